"""An HTTP server with OpenAI's and SGLang's routes, over the engine's service."""

from nybble.serve.options import ServeOptions
from nybble.serve.run import serve

__all__ = ["ServeOptions", "serve"]
