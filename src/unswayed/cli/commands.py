"""The commands."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from unswayed.cli.flags import Json, Quiet, Recipe, with_flags
from unswayed.cli.launching import launch
from unswayed.core.errors import require
from unswayed.experiment import settings as kinds

_UNDER_THRESHOLD = 3

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)

Run = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run folder.")]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="The folder for the results.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already there.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Runs at once; by default one a core.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"unswayed {version('unswayed')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Train classifiers that hold against perturbed inputs, lying clients, or both."""


def _run(
    command: str, flags: dict[str, Any], recipe: str | None, as_json: bool, quiet: bool
) -> Any:
    from unswayed.experiment.running import execute, settings_for

    settings = settings_for(command, flags, recipe)
    return settings, launch(
        lambda context: execute(settings, context), as_json, quiet, settings.device
    )


def _sweep(recipe: dict[str, Any], as_json: bool, quiet: bool, **options: Any) -> None:
    from unswayed.experiment.sweep import sweep

    device = recipe.get("device", "auto")
    launch(lambda context: sweep(recipe, context=context, **options), as_json, quiet, device)


@app.command()
def demo(
    out: Out = None, overwrite: Overwrite = False, as_json: Json = False, quiet: Quiet = False
) -> None:
    """See both defences at work on the digits, in under a minute."""
    from unswayed.experiment.demo import DEMO

    if not (quiet or as_json):
        print(
            "10 clients learn the digits. 2 of them lie, and test images are attacked at L∞ 0.15."
        )
    _sweep(DEMO, as_json, quiet, out=out, overwrite=overwrite, showcase=True)


@app.command()
@with_flags(kinds.TrainSettings)
def train(recipe: Recipe = None, as_json: Json = False, quiet: Quiet = False, **flags: Any) -> None:
    """Train a model on one machine's data, with TRADES if there is an epsilon."""
    _run("train", flags, recipe, as_json, quiet)


@app.command()
@with_flags(kinds.EvaluateSettings)
def evaluate(
    run: Annotated[str | None, typer.Argument(metavar="[RUN_DIR]", help="A run folder.")] = None,
    recipe: Recipe = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Attack a run's model, or one trained elsewhere, and report how well it holds."""
    settings, result = _run("evaluate", {**flags, "run": run}, recipe, as_json, quiet)
    found, least = result["robust_accuracy"], settings.min_robust_accuracy or 0
    if found < least:
        print(f"Robust accuracy is {found:.2%}, under the required {least:.2%}.", file=sys.stderr)
        raise typer.Exit(_UNDER_THRESHOLD)


@app.command()
@with_flags(kinds.SimulateSettings)
def simulate(
    recipe: Recipe = None, as_json: Json = False, quiet: Quiet = False, **flags: Any
) -> None:
    """Train across simulated clients, some of whom lie."""
    _run("simulate", flags, recipe, as_json, quiet)


@app.command()
def sweep(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A TOML file with a sweep table.")
    ],
    out: Out = None,
    data: Annotated[str | None, typer.Option(help="Use this data instead of the recipe's.")] = None,
    workers: Workers = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Run every combination of some settings. Run it again to finish an interrupted sweep."""
    values = kinds.read_recipe(recipe) | ({"data": data} if data else {})
    out = out or values.get("out") or f"runs/{Path(recipe).stem}"
    _sweep(values, as_json, quiet, out=out, workers=workers, overwrite=overwrite)


@app.command()
@with_flags(kinds.TrainSettings)
def tradeoff(
    beta: Annotated[str, typer.Option(metavar="A,B", help="The values of β.")] = "0.1,1,3,6,12",
    seed: Annotated[str, typer.Option(metavar="A,B", help="The seeds.")] = "0",
    recipe: Recipe = None,
    workers: Workers = None,
    as_json: Json = False,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Train at several values of β, and plot clean against robust accuracy."""
    values = kinds.read_recipe(recipe) if recipe else {}
    values |= {name: value for name, value in flags.items() if value is not None}
    require("epsilon" in values, "The trade-off needs a radius: give --epsilon.")
    overwrite = bool(values.pop("overwrite", False))
    values |= {"command": "train", "sweep": {"beta": beta.split(","), "seed": seed.split(",")}}
    _sweep(values, as_json, quiet, workers=workers, overwrite=overwrite)


@app.command()
def predict(
    run: Run,
    data: Annotated[
        str, typer.Option(help="An image, a folder of images, a table or a .npz file.")
    ],
    decimal: Annotated[str | None, typer.Option(help="A table's decimal mark, if open.")] = None,
    as_json: Json = False,
) -> None:
    """Print a run's predictions for new data, as CSV."""
    from unswayed.experiment import using

    require(decimal in (None, ".", ","), f"--decimal is . or , and not '{decimal}'.")
    rows = using.predict(run, data, decimal=decimal)
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    sys.stdout.write(json.dumps(rows) + "\n" if as_json else using.to_csv(table))


@app.command()
def export(
    run: Run,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="By default RUN_DIR/model.pt2.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a run's model as a file that plain PyTorch loads with torch.export.load."""
    from unswayed.experiment import using

    file = Path(out or Path(run) / "model.pt2")
    require(overwrite or not file.exists(), f"{file} exists. Add --overwrite to replace it.")
    using.export(run, file)
    print(f"Wrote {file}")


@app.command()
def certs(
    out: Annotated[str, typer.Option(metavar="KITS", help="The folder of kits.")],
    server: Annotated[str, typer.Option(help="The names or addresses that sites will dial.")] = "",
    sites: Annotated[str, typer.Option(metavar="A,B", help="The sites' names.")] = "",
    add: Annotated[str, typer.Option(metavar="A,B", help="Sites to add to existing kits.")] = "",
    revoke: Annotated[str, typer.Option(metavar="A,B", help="Sites to shut out.")] = "",
) -> None:
    """Make a private certificate authority, and a kit for the server and for each site."""
    from unswayed.deployment import require_extra

    require_extra("serve", "cryptography")
    from unswayed.deployment import authority

    def names(text: str) -> list[str]:
        return [name.strip() for name in text.split(",") if name.strip()]

    if add or revoke:
        require(not (server or sites), "--add and --revoke go without --server and --sites.")
        authority.change_sites(Path(out), names(add), names(revoke))
    else:
        authority.create(Path(out), names(server), names(sites))
    print(f"The kits are in {out}. Give each site its own folder alone, and keep ca/ private.")


@app.command()
@with_flags(kinds.ServeSettings)
def serve(recipe: Recipe = None, as_json: Json = False, quiet: Quiet = False, **flags: Any) -> None:
    """Coordinate a real federation. --data is the server's own test data."""
    _run("serve", flags, recipe, as_json, quiet)


@app.command()
@with_flags(kinds.JoinSettings)
def join(recipe: Recipe = None, as_json: Json = False, quiet: Quiet = False, **flags: Any) -> None:
    """Take part in a real federation as a site. The data stays on this machine."""
    _run("join", flags, recipe, as_json, quiet)
