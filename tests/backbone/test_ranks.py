import pytest

from tests.backbone import ranks
from tests.distributed.pool import Pool


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    made = Pool(2, tmp_path_factory.mktemp("ranks"))
    yield made
    made.close()


@pytest.mark.parametrize(
    ("kind", "units"),
    [("llama", "blocks"), ("llama", "parts"), ("llama", "layers"), ("lfm2", "blocks"), ("plain", "blocks")],
)
def test_fsdp2_with_no_more_collectives(pool, kind, units):
    pool.run(ranks.fsdp2, kind, units)


@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1(pool, use_orig_params):
    pool.run(ranks.fsdp1, use_orig_params)


@pytest.mark.parametrize("kind", ["llama", "plain"])
def test_ddp_reduces_once(pool, kind):
    pool.run(ranks.ddp_trainer, kind)


def test_tensor_parallel_layers_stay_whole(pool):
    pool.run(ranks.tensor_parallel)
