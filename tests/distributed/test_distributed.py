import pytest

from tests.distributed import cases, training_cases

LAYOUTS = [("ddp", "tied"), ("fsdp1", "tied"), ("fsdp1", "own"), ("fsdp2", "root"), ("fsdp2", "own"), ("fsdp2", "tied")]


@pytest.mark.parametrize(("strategy", "layout"), LAYOUTS)
@pytest.mark.parametrize(("style", "accumulate"), [("subclass", 2), ("model", 2), ("model", 1)])
def test_trainer(pools, strategy, layout, style, accumulate):
    pools[2].run(cases.trainer_data_parallel, strategy, layout, style, accumulate)


@pytest.mark.parametrize(("strategy", "layout"), LAYOUTS)
@pytest.mark.parametrize("recomputed", [False, True])
def test_fabric(pools, strategy, layout, recomputed):
    pools[2].run(cases.fabric_data_parallel, strategy, layout, recomputed)


@pytest.mark.parametrize("model", ["gpt", "llama", "without positions"])
def test_the_hook_on_packed_rows_under_fsdp2(pools, model):
    pools[2].run(cases.the_hook_on_packed_rows_under_fsdp2, model)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_extra_losses_across_ranks(pools, strategy):
    pools[2].run(cases.extra_losses_across_ranks, strategy)


@pytest.mark.parametrize("form", ["dtensor", "plain"])
def test_vocabulary_parallel(pools, form, backend):
    pools[2].run(cases.vocabulary_parallel, form, backend, 71)


@pytest.mark.parametrize("layout", ["shard", "replicate"])
@pytest.mark.parametrize("local_output", [True, False])
def test_column_parallel_head(pools, layout, local_output):
    pools[2].run(cases.column_parallel_head, layout, local_output)


@pytest.mark.parametrize(
    "case",
    ["gathered_once_a_step", "a_sharded_weight_is_refused", "logprobs_and_distillation_under_fsdp2",
     "untied_head_is_refused",
     "split_sequences", "metrics_and_memory", "whitening", "retrieval_example", "the_mixin_on_a_sharded_root",
     "the_monitor_under_fabric_with_uneven_micro_batches", "replicas_of_a_whole_head_sample_alike",
     "a_one_device_trainer_keeps_to_itself", "weights_load_after_a_first_forward_that_was_a_trial"],
)  # fmt: skip
def test_on_two_ranks(pools, case):
    pools[2].run(getattr(cases, case))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_killed_run_resumes_to_the_same_weights(pools, text_folder, strategy):
    pools[2].run(cases.resume, strategy, text_folder)


def test_a_stateful_loader_resumes_when_sharded(pools, tmp_path):
    pools[2].run(cases.a_stateful_loader_resumes_when_sharded, str(tmp_path))


@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallel_training(pools, ranks):
    pools[ranks].run(cases.tensor_parallel_training, ranks // 2)


def test_sampled_gradients_on_a_two_by_two_mesh(pools):
    pools[4].run(cases.sampled_gradients_under_sharding)


def test_memory_and_traffic_on_one_two_and_four_ranks(pools):
    pools[4].run(cases.memory_and_traffic)


def test_a_shard_without_vocabulary_entries(pools):
    pools[4].run(cases.vocabulary_parallel, "dtensor", "torch", 5)


@pytest.mark.parametrize("strategy", ["ddp", (2, 1)], ids=["ddp", "fsdp2"])
def test_one_rank_shares_prefixes_and_mfu_covers_both(pools, strategy):
    pools[2].run(training_cases.one_rank_shares_prefixes_and_mfu_covers_both, strategy)


@pytest.mark.parametrize("sizes", [(2, 1), (2, 2)], ids=str)
def test_muon_when_sharded(pools, sizes, tmp_path):
    pools[sizes[0] * sizes[1]].run(training_cases.muon_when_sharded, sizes, str(tmp_path))


def test_muon_is_refused_under_fsdp1(pools):
    pools[2].run(training_cases.muon_is_refused_under_fsdp1)


def test_a_spike_on_another_rank(pools, tmp_path):
    pools[2].run(training_cases.a_spike_on_another_rank, str(tmp_path))
