# A small GPT at 8,192 tokens of context, on the prose and the code that ship with Python. It needs no network.
# On your own text:  lightning fit --config long_ctx --data.sources '{"notes": "notes/"}'
# A tokenizer is trained on the text, unless you name one with --data.tokenizer gpt2.
config_version: 1
seed_everything: 0
auto_precision: true  # bf16-mixed on a GPU that has it, float32 elsewhere
model:
  model:
    class_path: lit_chunkce.GPT
    init_args: {vocab_size: null, dim: 64, layers: 2, heads: 1}  # the vocabulary is the tokenizer's
  learning_rate: 0.01
  warmup_steps: 3
data:
  class_path: lit_chunkce.PythonTextDataModule
  init_args: {seq_len: 8192, batch_size: 1, vocab_size: 16384}
trainer:
  accelerator: auto
  devices: 1
  max_steps: 24
  val_check_interval: 12
  check_val_every_n_epoch: null
  limit_val_batches: 16  # so that a large folder's first run is short too
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  enable_model_summary: false
  default_root_dir: runs
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: long_ctx, flush_logs_every_n_steps: 1}
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lit_chunkce.BackwardMemoryMonitor
      init_args: {auto_plot: true}
    - class_path: lit_chunkce.ProgressLogger
    - class_path: lit_chunkce.RunSummary
