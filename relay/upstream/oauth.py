"""OAuth's client-credentials flow, as flagd does it for an HTTP source."""

import math
from typing import Annotated

import httpx
import msgspec
import trio

from relay.config.errors import BadSetting
from relay.config.settings import OAuthSettings, read_secret
from relay.net.errors import LinkError
from relay.upstream.web import Web, read_up_to, refusal

MAX_ANSWER_BYTES = 1 << 20
RENEW_AT = 0.9  # Of a token's life, so that none expires on its way.


class _Answer(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    expires_in: float | None = None


class Token:
    def __init__(self, options: OAuthSettings, web: Web) -> None:
        self._options, self._web = options, web
        self._token, self._renew_at = "", -math.inf

    async def authorization(self) -> str:
        """Raises LinkError."""
        if (now := trio.current_time()) >= self._renew_at:
            answer = await self._ask()
            self._token = answer.access_token
            self._renew_at = now + RENEW_AT * (answer.expires_in or math.inf)
        return f"Bearer {self._token}"

    async def _ask(self) -> _Answer:
        url, form = httpx.URL(self._options.token_url), self._form()
        try:
            async with self._web.request(
                "POST", url, {"accept": "application/json"}, form
            ) as reply:
                if reply.status_code != 200:
                    raise await refusal(reply)
                body = await read_up_to(reply, MAX_ANSWER_BYTES)
            return msgspec.json.decode(body, type=_Answer, strict=False)
        except ValueError, RecursionError:
            raise LinkError("the OAuth server's answer holds no access_token", "oauth") from None
        except LinkError as error:
            raise LinkError(f"no token from the OAuth server: {error}", error.kind) from None

    def _form(self) -> dict[str, str]:
        client_id, secret = self._options.client_id, self._options.client_secret
        if folder := self._options.client_dir:
            try:
                client_id = read_secret(folder / "client-id")
                secret = read_secret(folder / "client-secret")
            except BadSetting as error:
                raise LinkError(str(error), "oauth") from None
        return {"grant_type": "client_credentials", "client_id": client_id, "client_secret": secret}
