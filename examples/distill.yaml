# gpt2 into distilgpt2, on the files that --data.sources names.
config_version: 1
seed_everything: 0
model:
  class_path: examples.distill.Distiller
  init_args:
    model:
      class_path: lit_chunkce.load_pretrained
      init_args: {name: distilgpt2}
    teacher: gpt2
    divergence: forward_kl
    hard_label_weight: 0.1
    learning_rate: 5.0e-5
data:
  class_path: lit_chunkce.TextDataModule
  init_args: {seq_len: 512, batch_size: 1}
trainer:
  devices: 1
  max_epochs: 1
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: distill}
  callbacks:
    - class_path: lit_chunkce.RunSummary
    - class_path: lit_chunkce.SavePretrained
