"""DeepSpeed's ZeRO on CPU ranks. Optional: pip install -e '.[test-deepspeed]'."""

import copy
import importlib.util

import pytest
import torch.distributed as dist
from torch.testing import assert_close

import lit_chunkce as lc
from tests import toys
from tests.distributed.pool import Pool
from tests.head.test_never_wrong import Opaque
from tests.head.test_ways_to_write import LowRank

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
MODELS = {
    "linear": toys.Plain,
    "tied": lambda: toys.Plain(tied=True),
    "lora": lambda: toys.Plain(head=LowRank(2)),
    "opaque": lambda: toys.Plain(head=Opaque()),
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    made = Pool(2, tmp_path_factory.mktemp("ranks"))
    yield made
    made.close()


def train(stage, head, whole=True):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled on first use
    model, windows = MODELS[head](), [[toys.make_batch(seed=2 * step + rank) for rank in range(2)] for step in range(3)]
    plain = toys.train_plainly(copy.deepcopy(model), windows)
    config = {
        "train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
    }  # fmt: skip
    if whole and any(model.lm_head.children()):
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.lm_head)])
    optimizer = toys.sgd([parameter for parameter in model.parameters() if parameter.requires_grad])
    engine, *_ = deepspeed.initialize(model=lc.chunk_head(model, chunk_size=7), optimizer=optimizer, config=config)
    for window in windows:
        batch = window[dist.get_rank()]
        engine.backward(engine(batch["input_ids"], labels=batch["labels"]).loss)
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_close([p.detach().clone() for p in model.parameters()], [p.detach() for p in plain.parameters()])


@pytest.mark.parametrize("head", MODELS)
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_trains_as_one_plain_process_does(pool, stage, head):
    pool.run(train, stage, head)


def test_a_head_that_is_gathered_in_parts_is_refused(pool):
    with pytest.raises(AssertionError, match=r"UnsupportedModelError.*set_z3_leaf_modules"):
        pool.run(train, 3, "lora", False)
