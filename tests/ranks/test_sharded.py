"""Wrapped and sharded models come back as plain ones, and a stop keeps ranks in step."""

import random
import time

import pytest

from harness import Kernel

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

PRELUDE = """
import copy, os, torch, torch.distributed as dist, xspawn
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(5, 12), nn.Linear(12, 5), nn.LayerNorm(5)
        self.head, self.twin = nn.Linear(5, 3), nn.Linear(5, 3)
        self.twin.weight = self.head.weight
        self.register_buffer("scale", torch.tensor(2.0))
    def forward(self, x):
        x = self.norm(self.down(self.up(x).tanh())) * self.scale
        return self.head(x) + self.twin(x)
    def generate(self, x):
        return self.forward(x).argmax()

def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9, foreach=False)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
    return model, optimizer

def check(model, wanted):
    assert type(model) is Net and [type(each) for each in model.modules()] == [type(each) for each in wanted.modules()]
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())
    assert model.twin.weight is model.head.weight
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
    torch.testing.assert_close(trained(copy.deepcopy(model))[0](x), trained(copy.deepcopy(wanted))[0](x))

torch.manual_seed(0)
start, x, table = Net(), torch.randn(4, 5), torch.arange(35.0).reshape(5, 7)
reference, reference_optimizer = trained(copy.deepcopy(start))
PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("sharded")) as kernel:
        kernel.run(PRELUDE)
        kernel.await_template()
        kernel.run("%ranks start 4")
        kernel.run("""
            %%ranks
            dist.init_process_group("gloo")
            rank, line = dist.get_rank(), init_device_mesh("cpu", (4,))
            grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        """)
        yield kernel


@pytest.mark.parametrize(
    "wrap",
    [
        "nn.parallel.DistributedDataParallel(model)",
        "torch.compile(nn.parallel.DistributedDataParallel(model), backend='eager')",
        "fully_shard([model.up, model.down], mesh=line) and fully_shard(model, mesh=line)",
        "fully_shard(model, mesh=grid)",
        "parallelize_module(model, line, PLAN)",
        "fully_shard(parallelize_module(model, grid['tp'], PLAN), mesh=grid['dp'])",
    ],
)
def test_a_model_comes_back_plain_and_the_ranks_keep_theirs(ranks, wrap):
    ranks.run(f"%%ranks\nmodel = copy.deepcopy(start)\nmodel, optimizer = trained({wrap})")
    ranks.run("""
        for back, its_optimizer in xspawn.ranks["model, optimizer"]:
            check(back, reference)
            assert its_optimizer.param_groups[0]["params"][0] is back.up.weight
            torch.testing.assert_close(its_optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"])
        del back
        for output in xspawn.ranks["trained(model)[0](x).detach()"]:
            torch.testing.assert_close(output, trained(copy.deepcopy(reference))[0](x))
    """)


def test_a_module_keeps_its_own_hooks_and_its_full_precision(ranks):
    ranks.run("""
        %%ranks
        model = copy.deepcopy(start)
        model.group = dist.group.WORLD
        model.register_forward_hook(lambda module, args, output: output + 1)
        model.norm.forward = torch.compile(model.norm.forward, backend="eager")
        fully_shard(model, mesh=line, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=False)
        register_fsdp_forward_method(model, "generate")
        model.generate(x)
        assert model.up.weight.dtype == torch.bfloat16
    """)
    ranks.run("""
        back = xspawn.ranks["model"][3]
        assert torch.equal(back(x), start(x) + 1) and back.generate(x) == start.generate(x)
        assert "only in the rank that made it" in repr(back.group)
        state = xspawn.ranks["model.state_dict()"][1]
        assert {type(each) for each in state.values()} == {torch.Tensor}
        assert state["twin.weight"].data_ptr() == state["head.weight"].data_ptr()
        Net().load_state_dict(state)
        assert torch.equal(xspawn.ranks["model.up"][0].weight, start.up.weight)
        weight, head, back = xspawn.ranks["model.up.weight, model.head, model"][0]
        assert weight is back.up.weight and head.weight is back.twin.weight
        torch.testing.assert_close(back.state_dict(), start.state_dict())
    """)


def test_what_was_added_to_a_wrapper_or_a_layer_comes_back(ranks):
    ranks.run("""
        class Tempered(nn.parallel.DistributedDataParallel):
            def forward(self, x):
                return super().forward(x) * self.heat
    """)
    ranks.run("""
        %%ranks
        def normed():
            model = copy.deepcopy(start)
            nn.utils.parametrizations.weight_norm(model.up)
            return model
        tempered, sharded = Tempered(normed()), normed()
        tempered.heat = nn.Parameter(torch.tensor(2.0))
        noted, hooked = (nn.parallel.DistributedDataParallel(normed()) for _ in range(2))
        noted.best = 0.9
        hooked.register_forward_hook(lambda module, args, output: output + 1)
        fully_shard(sharded.up, mesh=line), fully_shard(sharded, mesh=line)
    """)
    ranks.run("""
        tempered_back, noted_back, hooked_back, sharded_back = xspawn.ranks["tempered, noted, hooked, sharded"][1]
        assert isinstance(tempered_back, Tempered) and type(noted_back) is Net and noted_back.best == 0.9
        torch.testing.assert_close(copy.deepcopy(tempered_back)(x), start(x) * 2)
        torch.testing.assert_close(hooked_back(x), start(x) + 1)
        for each in (noted_back, sharded_back):
            torch.testing.assert_close(each(x), start(x))
            assert "up.parametrizations.weight.original1" in each.state_dict()
        del tempered_back, noted_back, hooked_back, sharded_back, each
    """)


def test_a_result_stays_on_the_cpu_if_its_device_cannot_make_a_context(ranks):
    out = ranks.run("""
        from xspawn._transfer.values import gpu_choice
        class Refused:
            def to(self, device):
                raise torch.AcceleratorError("CUDA error: out of memory")
        assert type(gpu_choice.for_result(Refused(), "meta")) is Refused
    """)
    assert "(CUDA error: out of memory). The rest of them is on the CPU" in out.text


def test_shards_are_matched_by_their_place_at_any_depth(ranks):
    ranks.run("""
        class Box:
            def __init__(self, **fields): vars(self).update(fields)
    """)
    ranks.run("""
        %%ranks
        rows = {name: distribute_tensor(table * n, line, [Shard(0)]) for n, name in enumerate("abc")}
        terms = torch.full((2,), rank + 1.0)
        found = Box(
            rows=dict(sorted(rows.items(), reverse=rank % 2)),
            deep=[(rank, distribute_tensor(table, grid, [Shard(1), Shard(1)]))],
            part=distribute_tensor(table + rank // 2, grid["tp"], [Shard(1)], src_data_rank=None),
            total=DTensor.from_local(terms, line, [Partial()]),
            mixed=DTensor.from_local(terms, grid, [Partial("max"), Shard(0)]),
            norm=torch.linalg.vector_norm(rows["b"]),
        )
    """)
    ranks.run("""
        for number, box in enumerate(xspawn.ranks["found"]):
            assert all(torch.equal(box.rows[name], table * n) for n, name in enumerate("abc"))
            assert box.deep[0][0] == number and torch.equal(box.deep[0][1], table)
            assert torch.equal(box.part, table + number // 2)
            assert (box.total.tolist(), box.mixed.tolist()) == ([10, 10], [3, 3, 4, 4])
            torch.testing.assert_close(box.norm, table.norm())
    """)


def test_a_shard_from_only_some_ranks_says_what_to_return(ranks):
    ranks.run("%%ranks\nrows = distribute_tensor(table, line, [Shard(0)])")
    out = ranks.attempt("""xspawn.ranks["{'rows': rows} if rank < 2 else None"]""")
    assert out.error == "ValueError" and "full_tensor()" in out.text
    assert (
        "result['rows'] is one shard of a DTensor, and no shard of it came from ranks 2, 3"
        in out.text
    )
    ranks.run("%%ranks\nsame = distribute_tensor(table, line, [Replicate()])")
    ranks.run("""assert torch.equal(xspawn.ranks["same if rank == 0 else None"][0], table)""")


def test_a_launch_keeps_its_shards_after_the_group_has_gone(ranks):
    ranks.run("""
        def train(from_all):
            dist.init_process_group("gloo")
            grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
            model, _ = trained(fully_shard(start, mesh=grid["dp"]))
            part = distribute_tensor(table, grid["tp"], [Shard(0)])
            is_returned = from_all or dist.get_rank() == 0
            dist.destroy_process_group()
            return {"loss": 0.5, "part": part, "model": model if is_returned else None}
        for result in (*xspawn.launch(train, [True], nprocs=2), *xspawn.last().results.values()):
            check(result["model"], reference)
            assert torch.equal(result["part"], table)
    """)
    out = ranks.attempt("xspawn.launch(train, [False], nprocs=2)")
    assert "no shard of it came from rank 1" in out.text
    assert ranks.value("xspawn.last().results[0]['loss']") == 0.5


LOOP = """
    %%ranks
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(start))
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4), torch.amp.GradScaler("cpu")
    loader = torch.utils.data.DataLoader(torch.randn(800, 5), 4, num_workers=int(rank == 0), persistent_workers=rank == 0)
    begun = finished = 0
    ask = __import__("functools").partial(xspawn.stopping)  # The loop's code does not show that it asks.
    def loop(steps, asks=False, pause=0):
        global begun, finished
        last = finished + steps
        while True:
            for batch in loader:
                if finished == last or (asks and ask()):
                    return "left at", finished
                begun += 1
                scaler.scale(model(batch).pow(2).mean()).backward()
                __import__("time").sleep(pause * rank)
                scaler.step(optimizer)
                for parameter in model.parameters():
                    parameter.grad = None
                scaler.update()
                finished += 1
                if finished == last - steps + 2:
                    print("training")
    loop(3)
"""
STATES = """xspawn.ranks["begun, finished, [p.tolist() for p in model.parameters()]"]"""


def assert_in_step(ranks):
    first, *others = ranks.value(STATES)
    assert others == [first] * 3 and first[0] == first[1]


def stop_when_training(ranks, code):
    return ranks.interrupt_when(code, lambda out: out.streams.count("training") == 4)


def test_a_stop_lets_all_ranks_finish_the_same_round_of_their_loop(ranks):
    ranks.run(LOOP)
    for pause in (0, 0.05):
        out = stop_when_training(ranks, f"%%ranks\nloop(10**6, pause={pause})")
        assert out.error == "KeyboardInterrupt" and "stopped at the same step" in out.text
        assert_in_step(ranks)
    ranks.run("%%ranks\nloop(2)")
    assert_in_step(ranks)


def test_a_stop_waits_out_inner_loops_and_what_only_one_rank_does(ranks):
    ranks.run(LOOP)
    out = stop_when_training(
        ranks,
        """
        %%ranks
        weights = list(model.parameters())
        pair = torch.optim.Adam(weights[:2], 1e-4), torch.optim.Adam(weights[2:], 1e-4)
        probe = torch.optim.SGD([nn.Parameter(torch.ones(1))])
        for step in range(10**6):
            model(x).sum().backward()
            for each in pair:
                each.step()
            for _ in range(3 if rank == 0 else 0):
                probe.step()
            model.zero_grad()
            if step == 2:
                print("training")
                if rank == 0:
                    __import__("time").sleep(4)
                dist.barrier()
        """,
    )
    assert "have stopped at the same step" in out.text, out.text
    counts = "[int(each.state_dict()['state'][0]['step']) - step for each in pair]"
    first, *others = ranks.value(f'xspawn.ranks["step, {counts}, weights[0].grad"]')
    assert others == [first] * 3 and first[1:] == ([1, 1], None)
    assert_in_step(ranks)


def test_a_stop_waits_for_the_first_question_until_a_second_press(ranks):
    ranks.run(LOOP)
    epochs = "%%ranks\nwhile True:\n    loop({}, pause=0.01)\n    if xspawn.stopping(): break\nprint('saved')"
    assert stop_when_training(ranks, epochs.format(6)).streams.count("] saved") == 4
    assert ranks.value(STATES)[0][1] % 6 == 3
    out = ranks.start(epochs.format(10**6))
    for sign in ("training", "to call `xspawn.stopping()`"):
        ranks.pump_until(lambda sign=sign: sign in out.streams)
        ranks.manager.interrupt_kernel()
    assert "have stopped at the same step" in ranks.finish(out, 20).text
    assert_in_step(ranks)


def test_ranks_that_ask_whether_to_stop_leave_by_themselves(ranks):
    ranks.run(LOOP)
    out = stop_when_training(ranks, "%%ranks\nloop(10**6, asks=True)")
    finished = ranks.value(STATES)[0][1]
    assert out.error == "KeyboardInterrupt" and out.text.count(f"('left at', {finished})") == 4
    assert f"('left at', {finished + 2})" in ranks.run("%%ranks\nloop(2, asks=True)").text


def test_a_second_press_does_not_wait_for_ranks_that_are_leaving(ranks):
    ranks.run(LOOP)
    out = ranks.start("%%ranks\nloop(10**6, asks=True)\n__import__('time').sleep(600)")
    for sign in ("training", "interrupt them at once"):
        ranks.pump_until(lambda sign=sign: sign in out.streams)
        ranks.manager.interrupt_kernel()
    assert ranks.finish(out, 20).error == "KeyboardInterrupt"
    assert_in_step(ranks)


def test_ranks_that_are_stopped_elsewhere_are_told_a_cure_that_works(ranks):
    ranks.run(LOOP)
    out = stop_when_training(
        ranks,
        """
        %%ranks
        model(x).sum().backward()
        if rank == 0:
            optimizer.step()
        print("training")
        __import__("time").sleep(600)
        """,
    )
    assert out.error == "KeyboardInterrupt" and "replicas may differ" in out.text
    first, second, *_ = ranks.value(STATES)
    assert first != second
    cure = "\n".join(line[4:] for line in out.streams.splitlines() if line.startswith("    "))
    cure = cure[cure.index("dist.destroy") :].replace("...", "'gloo'")
    ranks.run(f"%%ranks\nfrom torch.nn.parallel import DistributedDataParallel\n{cure}\nloop(3)")
    assert_in_step(ranks)


@pytest.mark.soak
def test_a_hundred_stops_at_random_moments_leave_the_replicas_equal(ranks):
    ranks.run(LOOP)
    for _ in range(100):
        out = ranks.start("%%ranks\nloop(10**6)")
        ranks.pump_until(lambda out=out: out.contents("execute_input"))
        time.sleep(0.02 + 0.3 * random.random() ** 2)
        ranks.manager.interrupt_kernel()
        assert ranks.finish(out).error == "KeyboardInterrupt" and "may differ" not in out.text
        assert_in_step(ranks)
    assert ranks.value(STATES)[0][1] > 100
