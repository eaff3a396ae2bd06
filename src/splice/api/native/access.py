"""Tokens."""

from splice.api.native import paging, views
from splice.api.routing import Call
from splice.devices import tokens
from splice.model.page import Page
from splice.protocol import (
    TokenSpec,
    TokenView,
)


async def list_tokens(call: Call) -> Page[TokenView]:
    return paging.page(call, call.state.tokens, paging.by_name, views.token)


async def create_token(call: Call, body: TokenSpec) -> TokenView:
    """Only this answer has the secret."""
    secret = tokens.new_secret()
    return views.token(
        await call.write(tokens.create, body.name, body.project, body.roles, secret, body.expires_in), secret
    )


async def delete_token(call: Call, name: str) -> None:
    await call.write(tokens.delete, name)
