# Extend a pretrained model's context, and train it on your long documents. It needs transformers, and peft for LoRA.
#   lightning fit --config extend --data.sources '{"books": "books/"}'
# For another length, set both --model.model.context_length and --data.seq_len.
# Add --model.model.lora_rank 16 for LoRA, and --model.model.name for another model or a folder.
config_version: 1
seed_everything: 0
auto_precision: true  # bf16-mixed on a GPU that has it, float32 elsewhere
model:
  model:
    class_path: lit_chunkce.load_pretrained
    init_args: {name: HuggingFaceTB/SmolLM2-135M, context_length: 32768}
  learning_rate: 2.0e-5
  chunk_backbone: true
  metrics:
    - class_path: lit_chunkce.ByPosition
      init_args:
        metric: lit_chunkce.MeanLoss
        edges: [2048, 8192, 16384]
data:
  class_path: lit_chunkce.TextDataModule
  init_args: {seq_len: 32768, batch_size: 1}
trainer:
  accelerator: auto
  devices: 1
  max_epochs: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  enable_model_summary: false
  default_root_dir: runs
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: extend, flush_logs_every_n_steps: 10}
  callbacks:
    - class_path: lightning.pytorch.callbacks.TQDMProgressBar
    - class_path: lit_chunkce.BackwardMemoryMonitor
      init_args: {every_n_steps: 10}
    - class_path: lit_chunkce.ProgressLogger
    - class_path: lit_chunkce.RunSummary
    - class_path: lit_chunkce.SavePretrained
