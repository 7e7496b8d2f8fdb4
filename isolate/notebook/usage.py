"""The flags of `%%isolate`, which can be read without IPython."""

from typing import Any, get_args

import click

from ..policy.flags import install_option, sandbox_options
from ..session.ops.run import Language


@click.command("%%isolate")
@click.option("--language", "-l", type=click.Choice(get_args(Language)), default="python")
@click.option("--input", "-i", "inputs", multiple=True, metavar="NAME", help="Copy a variable of yours in.")
@click.option(
    "--output", "-O", "outputs", multiple=True, metavar="NAME", help="Copy a sandbox's variable out."
)
@click.option("--result", "-o", metavar="NAME", help="Keep the Result in this variable.")
@click.option("--reset", is_flag=True, help="Start over in a new sandbox.")
@sandbox_options
@install_option
def usage(**flags: Any) -> None:
    """Run the cell in a sandbox. Cells with the same flags share one; with none, the last one goes on."""
