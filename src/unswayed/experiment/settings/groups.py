"""The groups of settings that several commands share."""

from dataclasses import dataclass, field
from typing import Any, Literal


def setting(default: Any, help: str, **limits: float) -> Any:
    """A field with its help. The limits ge, gt, le and lt are checked when settings are made."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass(frozen=True, kw_only=True)
class Data:
    data: str | None = setting(
        None, "A file, a folder, or digits, mnist, fashion-mnist or cifar10."
    )
    label: str | None = setting(None, "A table's label column.")
    site: str | None = setting(None, "A table's column that says which site holds each row.")
    ignore: tuple[str, ...] = setting((), "Columns that are no features, such as identifiers.")
    categorical: tuple[str, ...] = setting((), "Columns whose numbers are codes.")
    decimal: Literal[".", ","] | None = setting(None, "The decimal mark, if a file leaves it open.")
    image_size: int | None = setting(None, "Scale and crop images to this side.", ge=1, le=4096)
    classes: tuple[str, ...] = setting((), "The class names, in the order of the model's logits.")


@dataclass(frozen=True, kw_only=True)
class Model:
    model: str | None = setting(
        None,
        "mlp, small-cnn, vgg11, resnet18, preact-resnet18, wrn-34-10, timm/NAME, "
        "transformers/REPOSITORY or package.module:factory. Training defaults to mlp, or to "
        "small-cnn for images in train.",
    )
    weights: str | None = setting(None, "A .safetensors or .pt file of weights to load.")
    dropout: float = setting(0.0, "Dropout in mlp and small-cnn.", ge=0, lt=1)


@dataclass(frozen=True, kw_only=True)
class Threat:
    epsilon: float | None = setting(
        None,
        "The radius, such as 0.3 or 8/255. For a table, a share of each feature's range.",
        ge=0,
    )
    norm: Literal["linf", "l2"] = setting("linf", "The norm of the threat.")
    bounds: tuple[float, ...] = setting(
        (), "LOW,HIGH for every feature. Images default to 0,1 and other data to no bounds."
    )
    frozen: tuple[str, ...] = setting((), "Columns that an attacker cannot change.")
    feature_radius: dict[str, float] | None = setting(
        None, "COLUMN=RADIUS,... in the columns' own units, instead of a share of their range."
    )


@dataclass(frozen=True, kw_only=True)
class Attack:
    attack: str = setting(
        "default", "default, standard (all of AutoAttack), quick, pgd, apgd, fab, square or fgsm."
    )
    attack_steps: int | None = setting(None, "Steps or queries of pgd, apgd, fab or square.", ge=1)
    attack_step_size: float | None = setting(None, "The step size of pgd.", gt=0)
    examples: int = setting(1000, "How many test examples to attack; 0 for all.", ge=0)


@dataclass(frozen=True, kw_only=True)
class Objective:
    objective: str | None = setting(
        None,
        "standard, trades, pgd, mart, one-step or package.module:name. "
        "The default is trades if there is an epsilon.",
    )
    beta: float = setting(6.0, "The weight on robustness in trades and mart.", ge=0)
    steps: int = setting(10, "Steps of the search in training.", ge=0)
    step_size: float | None = setting(None, "Its step size; by default 2.5 radii in all.", gt=0)
    final_step_size: float | None = setting(None, "Shrink the step size to this.", gt=0)
    search_start: Literal["near", "uniform"] | None = setting(None, "Where the search starts.")
    train_epsilon: float | None = setting(None, "Train at this radius instead of epsilon.", ge=0)
    label_smoothing: float = setting(0.0, "Label smoothing.", ge=0, lt=1)
    awp: float = setting(0.0, "Adversarial weight perturbation; 0.005 is usual.", ge=0, lt=1)
    shift: int = setting(0, "Augment images by moving them up to this many pixels.", ge=0)
    flip: bool = setting(False, "Augment images by mirroring them.")


@dataclass(frozen=True, kw_only=True)
class Rounds:
    aggregator: str = setting(
        "guarded-screening",
        "A rule, such as screening, mean, centered-clipping(radius=3) or arc+nnm+trimmed-mean.",
    )
    radius: float | None = setting(None, "The radius of screening or centered-clipping.", ge=0)
    tolerate: int | None = setting(
        None, "How many liars a rule assumes. In a simulation, the true number by default.", ge=0
    )
    site_weights: dict[str, float] | None = setting(None, "SITE=WEIGHT,... Others weigh 1.")
    rounds: int = setting(600, "Rounds of training.", ge=1)
    batch_size: int = setting(32, "Examples in a client's batch.", ge=1)
    momentum: float = setting(0.9, "The clients' momentum.", ge=0, lt=1)
    local_steps: int = setting(1, "Steps that a client takes in a round, as in FedAvg.", ge=1)
    lr: float = setting(0.1, "The learning rate.", gt=0)
    optimizer: Literal["sgd", "adamw", "muon"] = setting("sgd", "The server's optimiser.")
    server_momentum: float = setting(0.0, "The server's own momentum.", ge=0, lt=1)
    weight_decay: float = setting(0.0, "Weight decay.", ge=0)
    schedule: Literal["constant", "cosine", "linear", "step"] = setting(
        "constant", "How the server's learning rate changes."
    )
    eval_every: int | None = setting(None, "Rounds between tests; by default 30 tests a run.", ge=1)


@dataclass(frozen=True, kw_only=True)
class Run:
    out: str | None = setting(None, "The run folder; by default a new one under runs/.")
    resume: bool = setting(False, "Go on from the checkpoint in the run folder.")
    overwrite: bool = setting(False, "Replace the run that is in the run folder.")
    seed: int = setting(0, "The seed of every random choice.")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "auto uses bfloat16 on a CPU that has it."
    )
    checkpoint_seconds: float = setting(30.0, "Seconds between checkpoints.", ge=0)
    tensorboard: bool = setting(False, "Also log to TensorBoard, in the run folder.")
