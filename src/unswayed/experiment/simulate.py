"""The `simulate` command."""

from dataclasses import replace

from unswayed.core.devices import pick_device
from unswayed.core.errors import require
from unswayed.core.examples import Examples
from unswayed.core.flat import count, trainable
from unswayed.data.loading import Data
from unswayed.data.partition import partition
from unswayed.experiment import assembly
from unswayed.experiment.context import SILENT, Context
from unswayed.experiment.folder import Result, RunFolder, read_result
from unswayed.experiment.measuring import Ending, conclude, fingerprint
from unswayed.experiment.methods import make_objective, make_poison, make_rule
from unswayed.experiment.rounds import resume, run_rounds, server_options
from unswayed.experiment.saved import SavedModel
from unswayed.experiment.settings import SimulateSettings
from unswayed.federated.federation import Federation, check_size

_DEFAULT_CLIENTS = 20


def simulate(settings: SimulateSettings, context: Context = SILENT) -> Result:
    device, attack = pick_device(settings.device), assembly.make_attack(settings)
    poison = make_poison(settings.poison or "none")
    require(
        settings.byzantine is not None or settings.poison in (None, "none"),
        f"Say how many clients use the poison '{settings.poison}' with --byzantine.",
    )
    require(
        settings.poison or not settings.byzantine,
        "Say what the liars do with --poison, such as adaptive-ipm.",
    )
    data = assembly.read_data(settings, context)
    data, schema = replace(data, everything=data.everything.to(device)), data.schema
    threat = assembly.make_threat(settings, schema)
    model, blueprint = assembly.new_model(settings, schema, "mlp", federated=True)
    assembly.check_fit(model.to(device).train(), data.test, schema)
    check_size(settings.clients or 1, count(list(trainable(model).values())))
    shards, liars = _shards(settings, data)
    tolerate = liars if settings.tolerate is None else settings.tolerate
    trained_against = assembly.training_threat(settings, schema)
    federation = Federation(
        model,
        list(shards.values()),
        objective=make_objective(settings, trained_against, settings.precision),
        aggregator=make_rule(settings.aggregator, settings.radius, tolerate),
        byzantine=liars,
        poison=poison,
        momentum=settings.momentum,
        batch_size=settings.batch_size,
        local_steps=settings.local_steps,
        participation=settings.participation,
        augment=assembly.make_augment(settings, schema),
        seed=settings.seed,
        names=list(shards),
        world=context.world,
        **server_options(settings, [*shards, *(f"liar {number}" for number in range(liars))]),
    )

    def play(stop: object) -> dict[str, float]:
        federation.step()
        return {"loss": federation.loss}

    folder = RunFolder(settings, context.world)
    if finished := read_result(folder.path):
        return finished
    mark = fingerprint(data)
    resume(federation, folder, mark)
    extras = run_rounds(play, federation.server, federation, data.test, folder, mark, context)
    # That liars wreck the model is a finding. With none, the settings are at fault.
    extras["failed"] = "stopped" in extras and not (liars and extras["stopped"] == "diverged")
    saved = SavedModel(model, blueprint, schema)
    ending = Ending(saved, data.test, threat, attack, extras, federation.ledger)
    return conclude(ending, folder, context)


def _shards(settings: SimulateSettings, data: Data) -> tuple[dict[str, Examples], int]:
    """The honest clients' data by name, and the number of liars."""
    asked = settings.byzantine or 0
    require(asked < 1 or asked == int(asked), "--byzantine is a whole number, or a share under 1.")
    scheme = settings.partition or ("iid" if data.sites is None else "site")
    if scheme == "site":
        sites = data.by_site()
        liars = int(asked) if asked >= 1 else round(len(sites) * asked / (1 - asked))
        require(
            settings.clients in (None, len(sites) + liars),
            f"The data has {len(sites)} sites, and {liars} liars join them. "
            "Drop --clients, or deal the rows out anew with --partition iid.",
        )
        return sites, liars
    clients = settings.clients or _DEFAULT_CLIENTS
    liars = int(asked) if asked >= 1 else round(clients * asked)
    require(
        2 * liars < clients,
        f"Liars must be fewer than half of the clients, but are {liars} of {clients}. "
        "Lower --byzantine or raise --clients.",
    )
    shards = partition(
        data.train, clients - liars, scheme, alpha=settings.alpha, seed=settings.seed
    )
    return {f"client {number}": shard for number, shard in enumerate(shards)}, liars
