"""The settings of each command."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from unswayed.experiment.settings.groups import (
    Attack,
    Data,
    Model,
    Objective,
    Rounds,
    Run,
    Threat,
    setting,
)


@dataclass(frozen=True, kw_only=True)
class Measured(Run, Attack, Threat, Model, Data):
    """A command that ends by measuring a model and writing a run folder."""

    command: ClassVar[str]


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Objective, Measured):
    command = "train"
    epochs: int = setting(10, "Passes over the labelled examples.", ge=1)
    batch_size: int = setting(64, "Labelled examples in a batch.", ge=1)
    optimizer: Literal["sgd", "adamw", "muon"] = setting("adamw", "The optimiser.")
    lr: float | None = setting(
        None, "By default 0.05 for sgd, 0.002 for adamw, 0.01 for muon; a fifth to fine-tune.", gt=0
    )
    momentum: float = setting(0.9, "The optimiser's momentum.", ge=0, lt=1)
    weight_decay: float = setting(5e-4, "Weight decay.", ge=0)
    schedule: Literal["constant", "cosine", "linear", "step"] = setting(
        "cosine", "How the learning rate changes."
    )
    milestones: tuple[float, ...] = setting((0.5, 0.75), "Shares of the run at which step drops.")
    lr_warmup: float = setting(0.03, "The share of the run over which the rate rises.", ge=0, le=1)
    epsilon_warmup: float = setting(0.2, "The same for the radius.", ge=0, le=1)
    ema: float = setting(0.0, "Keep a moving average of the weights, with this decay.", ge=0, lt=1)
    validation: float = setting(
        0.1, "The share held out to choose the epoch, up to 1,000 examples; 0 for none.", ge=0, lt=1
    )
    labeled: int | None = setting(None, "Use only this many of the training labels.", ge=2)
    unlabeled: str | None = setting(
        None, "More inputs, whose labels are not used: a path, or 'rest' for those left unlabelled."
    )
    unlabeled_ratio: float = setting(1.0, "Unlabelled examples for each labelled one.", gt=0)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Measured):
    command = "evaluate"
    run: str | None = setting(None, "A run folder, whose model, data and threat are the defaults.")
    examples: int = setting(0, "How many test examples to attack; 0 for all.", ge=0)
    batch_size: int | None = setting(None, "Examples in one pass through the model.", ge=1)
    transfer_from: str | None = setting(None, "Also attack with the gradients of this run's model.")
    min_robust_accuracy: float | None = setting(
        None, "Exit with status 3 if robust accuracy is under this fraction.", ge=0, le=1
    )


@dataclass(frozen=True, kw_only=True)
class Federated(Rounds, Objective, Measured):
    """A command that trains in rounds."""


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(Federated):
    command = "simulate"
    clients: int | None = setting(
        None, "Clients, liars included: by default 20, or the sites and the liars.", ge=1
    )
    byzantine: float | None = setting(
        None, "How many clients lie, or their share if under 1.", ge=0
    )
    poison: str | None = setting(
        None, "What the liars do, such as sign-flip, alie, adaptive-ipm or ipm(scale=10)."
    )
    partition: Literal["iid", "dirichlet", "sorted", "site"] | None = setting(
        None, "How data is split: by default by site if the data names sites, or else iid."
    )
    alpha: float = setting(0.5, "The Dirichlet parameter; lower is less even.", gt=0)
    participation: float = setting(1.0, "The share of clients that work in a round.", gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class ServeSettings(Federated):
    command = "serve"
    kit: str | None = setting(None, "The server's kit, from `unswayed certs`.")
    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 for all.")
    port: int = setting(8470, "The port to listen on.", ge=0, le=65535)
    deadline: float = setting(30.0, "Seconds that a round waits for a site.", gt=0)
    roster_wait: float = setting(
        300.0, "Seconds to wait for every site, before starting with a quorum.", ge=0
    )
    quorum_wait: float = setting(3600.0, "Seconds to wait for a quorum, before stopping.", gt=0)
    tolerate: int | None = setting(
        None,
        "How many sites may lie. A round needs 2·tolerate + 1 replies. "
        "By default, just under a third of the sites.",
        ge=0,
    )


@dataclass(frozen=True, kw_only=True)
class JoinSettings(Data):
    command: ClassVar[str] = "join"
    kit: str | None = setting(None, "This site's kit, from `unswayed certs`.")
    server: str | None = setting(None, "The server's HOST:PORT.")
    model: str | None = setting(None, "Needed if the server's model is not built in: its name.")
    objective: str | None = setting(None, "Needed if its objective is not built in: its name.")
    state: str | None = setting(None, "A folder for this site's momentum; by default the kit.")
    out: str | None = setting(None, "A new folder in which to keep the final model.")
    wait: float = setting(3600.0, "Seconds to keep trying to reach the server.", gt=0)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
