# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args:
      save_dir: runs
      name: stored
      version: null
      prefix: ''
      flush_logs_every_n_steps: 100
  callbacks:
  - class_path: lit_chunkce.RunSummary
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: null
      filename: '{step}'
      monitor: null
      verbose: false
      save_last: null
      save_top_k: -1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: null
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: true
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 5
  check_val_every_n_epoch: null
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 2
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lit_chunkce.ChunkedLMModule
  init_args:
    model:
      class_path: lit_chunkce.load_pretrained
      init_args:
        name: base
        context_length: null
        rope: null
        dtype: float32
        lora_rank: 1
        lora_alpha: null
        lora_dropout: 0.2
        lora_targets:
        - q_proj
        - up_proj
        gradient_checkpointing: false
        trust_remote_code: false
        revision: null
        attn_implementation: null
        load_in_4bit: false
        modules_to_save: null
        model_options: null
        lora_options: null
    head: null
    causal: true
    types: null
    token_bytes: null
    metrics: null
    global_mean: true
    label_argument: null
    learning_rate: 0.05
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.95
    schedule: cosine
    warmup_steps: null
    decay_steps: null
    min_lr_ratio: 0.1
    optimizer: null
    lr_scheduler: null
    chunk_backbone: false
    attend_across_documents: false
    exact_resume: true
    document_isolation: auto
    share_prefixes: false
    ignore_index: -100
    reduction: mean
    class_weights: null
    label_smoothing: 0.0
    z_loss: 0.0
    logit_scale: 1.0
    softcap: null
    vocab_size: null
    chunk_size: null
    memory_budget: null
    backend: auto
    static_shapes: false
    extra_stats: []
    gradient_tolerance: 0.0
data:
  class_path: lit_chunkce.TextDataModule
  init_args:
    sources:
      notes: notes.jsonl
    val_sources: null
    test_sources: null
    tokenizer: tokenizer.json
    vocab_size: null
    seq_len: 32
    batch_size: 1
    packing: true
    weights: null
    val_fraction: 0.3
    fields: null
    ignore_keys: []
    chat_template: null
    chat_template_kwargs: null
    allow_template_drops: false
    special_tokens_in_messages: []
    eos_token: null
    add_bos: true
    add_eos: true
    allow_overlap: false
    test_windows: rolling
    test_stride: null
    cache_dir: cache
    seed: 0
    num_workers: 0
config_version: 1
checkpoint_folder: /project/runs/stored/version_0/checkpoints
auto_precision: false
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
