"""The command `app`."""

from typing import Annotated

from typer import Option

from laguna_lab.system.process import interrupt_on_termination
from .flags import CLUSTER, LOADING, Options, load_options, with_flags


@with_flags(loading=LOADING | CLUSTER)
def app(
    loading: Options,
    model: Annotated[str, Option(help="Any model that `laguna-lab chat` takes.")] = "granite",
    port: Annotated[int | None, Option(min=1, max=65535, help="Default: the first free one from 7860.")] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs a password.")] = "127.0.0.1",
    password: Annotated[
        str | None, Option(envvar="LAGUNA_LAB_PASSWORD", help="Visitors must give it, and cannot name paths.")
    ] = None,
) -> None:
    """Chat with a model in your browser, and watch its experts work."""
    from laguna_lab.apps.ui.guard import check_address
    from laguna_lab.apps.ui.host import Host
    from laguna_lab.apps.ui.private_cache import private_cache

    check_address(host, password)
    shared = Host(model, load_options(loading), allow_paths=not password)
    interrupt_on_termination()  # however the app is ended, the usage profile is saved and the cache is removed
    with private_cache():
        from laguna_lab.apps.ui.serve import serve  # importing gradio takes seconds

        serve(shared, host, port, password)
