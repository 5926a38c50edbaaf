import pytest

from tests.distributed import sequence_cases as cases


@pytest.mark.parametrize(
    ("ranks", "size", "model", "backbone"),
    [
        (2, 2, "gpt", "none"),
        (2, 2, "subclass", "kept"),
        (2, 2, "copied positions", "chunked"),
        (2, 2, "three key-value heads", "none"),
        (2, 2, "sliding window", "kept"),
        (2, 2, "lora", "chunked"),
        (2, 2, "sinks and experts", "none"),
        (2, 2, "longrope", "none"),
        (4, 4, "llama", "kept"),
        (4, 2, "one key-value head", "chunked"),
        (4, 2, "subclass", "none"),
    ],
)
def test_two_clipped_steps_and_validation_match_one_process(pools, ranks, size, model, backbone):
    pools[ranks].run(cases.training, size, model, backbone)


@pytest.mark.parametrize(("ranks", "style"), [(2, "no hook"), (2, "separate_documents"), (4, "hook")])
def test_fabric(pools, ranks, style):
    pools[ranks].run(cases.fabric_training, 2, style)


@pytest.mark.parametrize("style", ["model", "subclass"])
def test_other_objectives(pools, style):
    pools[2].run(cases.objectives, style)


@pytest.mark.parametrize("case", ["batch_forms", "losses_of_the_models_own", "memory_and_its_estimate"])
def test_on_two_ranks(pools, case):
    pools[2].run(getattr(cases, case))


@pytest.mark.parametrize("case", ["every_rank_hears_of_one_groups_mistake", "a_shuffling_loader_and_predictions"])
def test_on_two_groups(pools, case):
    pools[4].run(getattr(cases, case))


@pytest.mark.parametrize("name", cases.REFUSED)
def test_every_rank_refuses(pools, name):
    pools[2].run(cases.refusal, name)


def test_text_data_stops_and_resumes(pools, text_folder):
    pools[4].run(cases.stop_and_resume, text_folder)


def test_exporting(pools, tmp_path):
    pools[2].run(cases.exporting, str(tmp_path))


@pytest.mark.parametrize(("ranks", "where"), [(2, "loader"), (2, "step"), (2, "nowhere"), (4, "loader")])
def test_tokens_count_once_along_the_tensor_axis(pools, ranks, where):
    pools[ranks].run(cases.rows_that_the_user_splits, where)
