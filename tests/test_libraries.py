"""Unedited notebooks of accelerate and Lightning, in a kernel that has touched CUDA."""

import pytest

from harness import Kernel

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
