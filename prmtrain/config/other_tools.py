"""Advice for a user who pastes the settings of TRL, LLaMA-Factory or OpenRLHF: what to write here instead.

Their keys are refused and not translated, because few mean quite the same here. A batch of rows, for example, is not a
batch of labels.
"""

from collections.abc import Collection

_BATCH = "it counts the batch over all processes, and accumulation follows from it"
_LAUNCH = "the launcher's configuration sets this, as in `accelerate launch --config_file configs/zero3.yaml`"
_ABSENT = "there is no such option; remove it"

# Each entry has their names, our key if there is one, and a clause of advice.
EQUIVALENTS: tuple[tuple[str, str | None, str], ...] = (
    ("model_name_or_path model_name pretrain base_model", "model.name_or_path", ""),
    ("adapter_name_or_path", "model.name_or_path", "an adapter that prmtrain saved names its own base model"),
    ("model_revision", "model.revision", ""),
    ("torch_dtype param_dtype pure_bf16", "model.dtype", ""),
    ("flash_attn", "packing.kernel", "FlashAttention is used by default where it runs"),
    ("quantization_bit load_in_8bit", "model.load_in_4bit", "only 4 bits are offered"),
    ("disable_dropout", "model.dropout", "dropout is off by default"),
    ("lora_r lora_rank", "lora.r", ""),
    ("use_peft finetuning_type", "lora.r", "a rank switches LoRA on, and without one all weights are trained"),
    ("lora_alpha", "lora.alpha", ""),
    ("lora_dropout", "lora.dropout", ""),
    ("lora_target_modules lora_target", "lora.target_modules", "a list of names, or all-linear"),
    ("lora_modules_to_save additional_target", "lora.modules_to_save", "the head is always saved"),
    ("template", "prm.template", "plain, babelscape, qwen or fover; the last two use the tokenizer's chat template"),
    ("placeholder_token", "prm.marker", "the text after each step, where its score is read"),
    ("step_separator", "prm.marker", "the text after each step. To split solutions, use data.train.step_separator"),
    ("reward_tokens", "prm.label_tokens", "write {correct: '+', wrong: '-'}, and set prm.head=label_token"),
    ("dataset_name dataset dataset_dir datasets", "data.train", "a path, a glob or a Hub id, or a list of them"),
    ("dataset_config", "data.train.subset", ""),
    ("dataset_train_split dataset_split train_split", "data.train.split", ""),
    ("dataset_probs interleave_probs", "data.train.weight", "it weights a source's loss; no rows are resampled"),
    ("input_key label_key dataset_text_field", "data.train.columns", "write {problem: NAME, labels: NAME}"),
    ("eval_dataset", "data.eval", ""),
    ("dataset_test_split eval_split", "data.eval.split", ""),
    ("val_size", "data.eval_fraction", "the share of the training problems to hold out"),
    ("cutoff_len max_len max_seq_length", "data.max_length", "the most tokens in a problem and its steps together"),
    ("max_prompt_length max_completion_length", "data.max_length", "one limit covers a problem and its steps together"),
    ("train_on_last_step_only mask_history", "data.last_step_only", ""),
    ("overwrite_cache", "data.cache", "false switches the cache off, but changed data is prepared again anyway"),
    (
        "packing neat_packing packing_samples padding_free",
        "packing.max_tokens",
        "rows are always packed; this sets the size",
    ),
    ("per_device_train_batch_size gradient_accumulation_steps", "train.labels_per_step", _BATCH),
    ("train_batch_size micro_train_batch_size", "train.labels_per_step", _BATCH),
    ("per_device_eval_batch_size", "packing.max_tokens", "evaluation runs on packs of this many tokens"),
    ("save_path ckpt_path", "train.output_dir", ""),
    ("seed", "train.seed", ""),
    ("max_epochs", "train.num_train_epochs", ""),
    ("max_samples", "train.max_steps", "to train on fewer rows, give a smaller file"),
    ("warmup_ratio lr_warmup_ratio", "train.warmup_steps", "a value below 1 is a share of the run"),
    ("lr_scheduler", "train.lr_scheduler_type", ""),
    ("l2", "train.weight_decay", ""),
    ("adam_betas", "train.adam_beta1", "the second value is train.adam_beta2"),
    ("max_norm", "train.max_grad_norm", ""),
    ("gradient_checkpointing", "train.activation_checkpointing", ""),
    ("disable_gradient_checkpointing", "train.activation_checkpointing", "it is off unless you set this"),
    ("enable_liger_kernel", "train.use_liger_kernel", ""),
    ("evaluation_strategy", "train.eval_strategy", ""),
    ("max_ckpt_num", "train.save_total_limit", ""),
    ("resume_from_checkpoint load_checkpoint", "train.resume", "true continues from the newest checkpoint"),
    ("overwrite_output_dir", "train.output_dir", "a finished run is never overwritten, so name a new folder"),
    ("early_stopping_steps", "train.early_stopping_patience", ""),
    ("use_wandb", "train.report_to", "set it to wandb, and put your key in WANDB_API_KEY"),
    ("wandb_project", "train.project", ""),
    ("wandb_run_name", "train.run_name", ""),
    ("wandb_org wandb_group", None, "set WANDB_ENTITY or WANDB_RUN_GROUP in the environment"),
    ("hub_token hf_hub_token", None, "set HF_TOKEN in the environment"),
    ("zero_stage adam_offload zpg overlap_comm local_rank", None, _LAUNCH),
    ("stage", None, "the command says what is trained: `prmtrain train` a PRM, `prmtrain sft` a language model"),
    ("config", None, "give the recipe's file as the first argument"),
    ("do_train do_eval lora_task_type remove_unused_columns", None, "this is not needed; remove it"),
    ("dataset_num_proc preprocessing_num_workers", None, "this is not needed; remove it"),
    ("plot_loss use_dora use_unsloth streaming dataset_streaming aux_loss_coef", None, _ABSENT),
)
# Common fields of `TrainingArguments`, listed so that advice needs no transformers. Here they go under `train`.
TRAINER_KEYS = (
    *("optim", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "bf16", "fp16", "tf32", "torch_compile", "use_liger_kernel"),
    *("activation_checkpointing", "gradient_checkpointing_kwargs", "deepspeed", "fsdp", "fsdp_config", "ddp_timeout"),
    *("logging_steps", "logging_strategy", "log_level", "report_to", "run_name", "project", "full_determinism"),
    *("eval_strategy", "eval_steps", "save_strategy", "save_steps", "save_total_limit", "save_only_model"),
    *("load_best_model_at_end", "metric_for_best_model", "push_to_hub", "hub_model_id", "dataloader_num_workers"),
)

_BY_NAME = {name: (ours, note) for names, ours, note in EQUIVALENTS for name in names.split()}


def advice(name: str, known: Collection[str]) -> str | None:
    """Return what to write for another tool's key, or None if it is not one. `known` are this command's keys."""
    if name not in _BY_NAME:
        return None
    ours, note = _BY_NAME[name]
    if ours == "train.labels_per_step" and ours not in known:
        ours = "train.rows_per_step"
    if ours is None:
        return f"Here {note}."
    if ours not in known and ours.removeprefix("train.") not in TRAINER_KEYS:
        return "This command has no such option."
    return f"Use {ours!r}: {note}." if note else f"Use {ours!r}."
