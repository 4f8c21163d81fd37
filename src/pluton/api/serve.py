"""`pluton serve`: an OpenAI-compatible server."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from pluton.core.process import settings_scope
from pluton.core.settings import DeviceChoice, Precision, parse_options
from pluton.distributed.hardware import Hardware
from pluton.engine.builder import build_engine
from pluton.model.handle import ModelHandle
from pluton.serve.app import create_app
from pluton.serve.generation_config import read_sampling_defaults
from pluton.serve.grammar import GrammarBackend
from pluton.serve.listener import ServerThread, bind_socket
from pluton.serve.request_handler import ServedModel
from pluton.serve.settings import ServeSettings


class Server:
    """Serves a model at `url` from construction until `close`."""

    def __init__(
        self,
        model: str | Path,
        *,
        chat_template: str | None = None,
        device: DeviceChoice = "auto",
        precision: Precision = "auto",
        **options: Any,
    ) -> None:
        """`options` are `host`, `port`, `name`, `api_key_env`, `int8`, `speculation` and limits."""
        settings = parse_options(ServeSettings, options)
        hardware = parse_options(Hardware, {"device": device, "precision": precision})
        settings.read_api_key()
        with ExitStack() as stack:
            stack.enter_context(settings_scope())
            server_socket = stack.enter_context(bind_socket(settings.host, settings.port))
            model_handle = ModelHandle.open(model, chat_template)
            chat = model_handle.get_chat_renderer(model_handle.optional_chat is None)

            from pluton.engine.config import adapt_for_serving
            from pluton.engine.engine import Engine
            from pluton.engine.threaded import ThreadedEngine

            def load_engine() -> Engine:
                engine = build_engine(
                    model_handle,
                    hardware.select_device(),
                    settings.int8,
                    speculation=settings.speculation == "auto",
                )
                engine.set_config(adapt_for_serving(engine.config, settings.cache_tokens))
                return engine

            policy = stack.enter_context(closing(ThreadedEngine(load_engine)))
            self.name = settings.name or _get_default_model_name(model)
            defaults = read_sampling_defaults(model_handle.files.generation)
            served_model = ServedModel(
                self.name,
                policy,
                chat,
                bool(model_handle.optional_chat),
                GrammarBackend(chat),
                defaults,
            )
            app = create_app(served_model, settings, policy.get_load_metrics)
            self._listener = stack.enter_context(closing(ServerThread(app, server_socket)))
            self.url, self._stack = self._listener.url, stack.pop_all()

    def wait(self) -> None:
        """Blocks until a signal arrives."""
        self._listener.wait()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _get_default_model_name(model: str | Path) -> str:
    """Returns a directory's name, or its stage's name, so that clients see no local path."""
    if not (directory := Path(model).expanduser().resolve()).is_dir():
        return str(model)
    return directory.parent.name if directory.name == "model" else directory.name
