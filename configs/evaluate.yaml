# Score a pretrained model on your documents, by type. It needs transformers.
#   lightning test --config evaluate --model.model.name gpt2 --data.sources '{"news": "news.jsonl", "notes": "notes/"}'
config_version: 1
seed_everything: 0
auto_precision: true  # bf16-mixed on a GPU that has it, float32 elsewhere
model:
  model:
    class_path: lit_chunkce.load_pretrained
    init_args: {name: HuggingFaceTB/SmolLM2-135M}
  metrics:
    - class_path: lit_chunkce.TokenCount
data:
  class_path: lit_chunkce.TextDataModule
  init_args: {seq_len: 1024, batch_size: 1}
trainer:
  accelerator: auto
  devices: 1
  default_root_dir: runs
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: evaluate}
