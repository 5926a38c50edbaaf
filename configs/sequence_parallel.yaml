# The small GPT with each row split over two devices (or CPU processes). For two groups of four:
#   --trainer.devices 8 --trainer.strategy.size 4
# Any other config takes the same lines under trainer: devices and strategy.
config_version: 1
seed_everything: 0
auto_precision: true  # bf16-mixed on a GPU that has it, float32 elsewhere
model:
  model:
    class_path: lit_chunkce.GPT
    init_args: {vocab_size: 16384, dim: 64, layers: 2, heads: 4}
  chunk_backbone: true
  learning_rate: 0.01
  warmup_steps: 3
data:
  class_path: lit_chunkce.PythonTextDataModule
  init_args: {seq_len: 8192, batch_size: 1, vocab_size: 16384}
trainer:
  accelerator: auto
  devices: 2
  strategy:
    class_path: lit_chunkce.SequenceParallelStrategy
    init_args: {size: 2}
  max_steps: 24
  val_check_interval: 12
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  enable_model_summary: false
  default_root_dir: runs
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: sequence_parallel, flush_logs_every_n_steps: 1}
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lit_chunkce.BackwardMemoryMonitor
    - class_path: lit_chunkce.ProgressLogger
    - class_path: lit_chunkce.RunSummary
