"""Which of the script's options each part reads."""

from typing import Protocol


class Devices(Protocol):
    num_threads: int | None
    logical_cpus: int
    tpu: str | None


class Shapes(Protocol):
    max_seq_length: int
    per_device_eval_batch_size: int
    group_by_length: bool
    xla: bool
    tpu: str | None

    @property
    def task(self) -> str: ...


class TaskSettings(Protocol):
    do_train: bool
    text_column: str | None
    pair_column: str | None
    label_column: str | None
    regression: bool | None
    max_seq_length: int
    doc_stride: int
    max_answer_length: int

    @property
    def task(self) -> str: ...


class ModelSettings(Protocol):
    model_name_or_path: str
    max_seq_length: int
    dropout: float | None
    seed: int


class OptimizerSettings(Protocol):
    optimizer: str
    learning_rate: float
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
