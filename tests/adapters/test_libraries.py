"""Unedited notebooks of accelerate and Lightning, in a kernel that has touched CUDA."""

import pytest

from harness import Kernel

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, os, sys, torch
driver = lambda: ctypes.CDLL("libcuda.so.1").cuInit(0)
assert driver() == 0
torch.manual_seed(0)
inputs = torch.randn(16, 2)
data = torch.utils.data.TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-1.0]]))
def new_layer():
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    return layer
def loss_of(model, batch):
    assert driver() == 0, "forked after CUDA"
    assert not any(weight.is_shared() for weight in model.parameters())
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
# With two ranks, a batch of 8 is half of the data, so each step is one on all of it.
alone = new_layer()
for _ in range(3):
    alone.weight.data -= 0.1 * torch.autograd.grad(loss_of(alone, data.tensors), alone.weight)[0]
def loader():
    return torch.utils.data.DataLoader(data, batch_size=8)
"""


@pytest.fixture(scope="module")
def touched(tmp_path_factory, fake_cuda):
    with Kernel(tmp_path_factory.mktemp("libraries"), env=fake_cuda) as kernel:
        kernel.run(PRELUDE)
        yield kernel


def test_accelerate_trains_in_clean_ranks(touched):
    out = touched.run("""
        from accelerate import Accelerator, notebook_launcher
        def training_loop(model):
            accelerator = Accelerator()
            assert accelerator.num_processes == 2
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
            for _ in range(3):
                for batch in batches:
                    optimizer.zero_grad()
                    accelerator.backward(loss_of(model, batch))
                    optimizer.step()
            accelerator.save(accelerator.unwrap_model(model).state_dict(), "weights.pt")
        Accelerator()
        notebook_launcher(training_loop, (new_layer(),), num_processes=2)
        torch.testing.assert_close(torch.load("weights.pt"), alone.state_dict())
    """)
    assert "Launching training on 2 CPUs." in out.text
    out = touched.attempt("notebook_launcher(lambda: 1 / int(os.environ['RANK']), num_processes=2)")
    assert out.error == "ChildFailedError"
    assert "ZeroDivisionError" in out.text


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook", "auto"])
def test_lightnings_trainer_hands_the_weights_back(touched, strategy):
    touched.run(f"""
        import lightning as L
        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = new_layer()
                self.steps = torch.zeros(1)
            def training_step(self, batch, index):
                self.steps += 1
                assert self.steps == self.global_step + 1, "the ranks share a tensor"
                return loss_of(self.layer, batch)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        model = Model()
        L.Trainer(accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=3).fit(model, loader())
        torch.testing.assert_close(model.layer.weight, alone.weight)
        assert "mpi4py.MPI" not in sys.modules
    """)


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook", "auto"])
def test_fabric_trains_private_copies(touched, strategy):
    touched.run(f"""
        import lightning as L
        def train(fabric, model, optimizer):
            model, optimizer = fabric.setup(model, optimizer)
            for _ in range(3):
                for batch in fabric.setup_dataloaders(loader()):
                    optimizer.zero_grad()
                    fabric.backward(loss_of(model, batch))
                    optimizer.step()
            return model.state_dict()
        model = new_layer()
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy="{strategy}")
        weights = fabric.launch(train, model, torch.optim.SGD(model.parameters(), lr=0.1))
        torch.testing.assert_close(weights, alone.state_dict())
        assert not model.weight.any()
    """)


LIGHTNING = """
    import lightning as L
    class Model(L.LightningModule):
        def training_step(self, batch, index):
            loss = torch.nn.functional.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
        def forward(self, x):
            return self.layer(x)
    QUIET = dict(accelerator="cpu", devices=2, logger=False, enable_progress_bar=False)
"""


def test_lightnings_ddp_leaves_what_a_script_would_have(touched):
    touched.run(LIGHTNING)
    touched.await_template()
    touched.run("""
        model = Model()
        model.layer = new_layer()
        best = L.pytorch.callbacks.ModelCheckpoint(monitor="loss")
        trainer = L.Trainer(strategy="ddp", max_epochs=2, callbacks=[best], **QUIET)
        trainer.fit(model, loader())
        assert (trainer.global_step, trainer.current_epoch) == (2, 2) and best.best_model_score > 0
        trainer.fit_loop.max_epochs = 3
        trainer.fit(model, loader())
        torch.testing.assert_close(model.layer.weight, alone.weight)
        assert best.best_model_path.endswith("epoch=2-step=3.ckpt")
    """)


def test_a_stopped_fit_leaves_rank_0s_module_and_logs(touched):
    touched.run(LIGHTNING)
    out = touched.interrupt_when(
        """
        from torch.nn.utils import parametrizations, prune
        class Changing(Model):
            def setup(self, stage):
                if stage == "fit":
                    self.made = torch.nn.Linear(2, 2).requires_grad_(False)
                    self.mean = torch.full((2,), 3.0)
                    prune.identity(self.layer, "weight")
                    parametrizations.weight_norm(self.spare).requires_grad_(False)
            def on_train_batch_end(self, outputs, batch, index):
                self.seen.append(self.layer.weight_orig.tolist())
                print("training", flush=True)
            def predict_step(self, batch):
                return self(batch[0])
        model = Changing()
        model.layer, model.spare, model.seen = new_layer(), torch.nn.Linear(2, 2), []
        model.register_buffer("mean", None)
        weight, seen, spare = model.layer.weight, model.seen, model.spare.weight.clone()
        options = {**QUIET, "logger": L.pytorch.loggers.CSVLogger("logs"), "enable_checkpointing": False}
        trainer = L.Trainer(strategy="ddp", max_epochs=-1, log_every_n_steps=1, **options)
        trainer.fit(model, loader())
        """,
        lambda out: out.streams.count("training") > 6,
    )
    assert out.error == "KeyboardInterrupt" and "cannot be pickled" not in out.text, out.text
    touched.run("""
        assert model.layer.weight_orig is weight and model.seen is seen and trainer.interrupted
        assert len(seen) == trainer.global_step >= 3 and weight.tolist() == seen[-1]
        torch.testing.assert_close(torch.tensor(seen[2]), alone.weight)
        torch.testing.assert_close(model.spare.weight, spare)
        assert "spare.parametrizations.weight.original0" in model.state_dict()
        assert model.made.in_features == 2 and model.mean.tolist() == [3, 3]
        torch.testing.assert_close(trainer.predict(model, loader()), [inputs[::2] @ weight.T])
        with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
            assert len(file.readlines()) == 1 + len(seen)
    """)


@pytest.mark.libraries  # It needs no other library, but takes long.
def test_lightnings_sharded_layers_come_back_and_are_sharded_again(touched):
    touched.run(LIGHTNING)
    touched.run("""
        from torch.distributed.fsdp import fully_shard
        class Sharded(Model):
            def __init__(self):
                super().__init__()
                self.layer = None
            def configure_model(self):
                if self.layer is None:
                    self.layer = new_layer().to_empty(device="cpu")
                    torch.nn.init.zeros_(self.layer.weight)
                    fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])
        model = Sharded()
        for epochs in (1, 2):
            strategy = L.pytorch.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
            L.Trainer(strategy=strategy, max_epochs=epochs, enable_checkpointing=False, **QUIET).fit(model, loader())
        assert type(model.layer) is torch.nn.Linear
        torch.testing.assert_close(model.layer.weight, alone.weight)
    """)


@pytest.mark.libraries  # Likewise.
def test_lightnings_loss_is_reported_as_the_step_returned_it(touched):
    touched.run(LIGHTNING)
    touched.run("""
        import xspawn
        def fit():
            model = Model()
            model.layer = new_layer()
            options = {**QUIET, "devices": 1, "enable_checkpointing": False}
            L.Trainer(max_epochs=1, accumulate_grad_batches=2, **options).fit(model, loader())
        xspawn.launch(fit, nprocs=1, env={"OMP_NUM_THREADS": "1"})  # As for two, which share its template.
        wanted = data.tensors[1][:8].pow(2).mean().item()
        assert abs(xspawn.last().metrics[0]["loss"] - wanted) < 1e-5
    """)


@pytest.mark.parametrize(
    ("method", "variable"), [("None", "RUN_NAME"), ("'spawn'", "ACCELERATE_DEBUG_MODE")]
)
def test_a_ranks_variables_do_not_make_its_loaders_workers_cold(touched, method, variable):
    touched.run("from accelerate import Accelerator, notebook_launcher")
    touched.await_template()
    out = touched.run(f"""
        from xspawn._workers import spawner
        def variable_in_worker(batch):
            return os.environ[{variable!r}]
        def load():
            Accelerator()
            os.environ[{variable!r}] = "0"
            batches = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=variable_in_worker, multiprocessing_context={method})
            for epoch in range(2):
                print(list(batches), repr(spawner.current().last_why_cold))
        notebook_launcher(load, num_processes=2)
    """)
    assert out.text.count("['0'] ''") == 4, out.text


def test_a_library_that_forces_fork_does_so_only_for_itself(start_kernel, fake_cuda, tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    (site / "forcing.py").write_text(
        "import multiprocessing as mp\n"
        "mp.set_start_method('fork', force=True)\n"
        "def run(function):\n"
        "    with mp.Pool(1) as pool:\n"
        "        return mp.get_start_method(), pool.apply(function)\n"
    )
    kernel = start_kernel(env={**fake_cuda, "PYTHONPATH": str(site)})
    kernel.run("import ctypes, forcing\ndef driver(): return ctypes.CDLL('libcuda.so.1').cuInit(0)")
    kernel.run("assert (driver(), in_worker(driver), forcing.run(driver)) == (0, 0, ('fork', 3))")
    kernel.run("mp.set_start_method('fork'); assert in_worker(driver) == 3")


@pytest.mark.libraries
def test_a_live_display_of_rich_leaves_only_its_last_state(kernel):
    out = kernel.run("""
        from rich.progress import Progress
        def work():
            with Progress() as progress:
                tasks = progress.add_task("train", total=4), progress.add_task("test", total=4)
                for step in range(4):
                    print("step", step)
                    progress.update(tasks[0], advance=1, refresh=True)
                    time.sleep(0.2)
        xspawn.launch(work, nprocs=1);
    """)
    assert [line.split()[0] for line in out.streams.splitlines()] == [
        *["step"] * 4,
        "train",
        "test",
    ]
    assert "100%" in out.streams and any("50%" in str(data) for data in out.displays)
