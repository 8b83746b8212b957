"""Clients for verifiers' interception server, through which a harness in this process must ask the model."""

import functools
import ssl

import httpx
import openai


def http_client() -> httpx.AsyncClient:
    """The server is on loopback, so no proxy applies. Its requests are bounded by verifiers' own timeouts."""
    return httpx.AsyncClient(verify=_no_certificates(), trust_env=False, timeout=None)


def model_client(endpoint: str, secret: str) -> openai.AsyncOpenAI:
    transport = openai.DefaultAsyncHttpxClient(verify=_no_certificates(), trust_env=False)
    return openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=transport)


@functools.cache
def _no_certificates() -> ssl.SSLContext:
    """The server speaks plain HTTP, and loading the usual certificates takes longer than a turn."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
