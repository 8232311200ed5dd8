"""`uctk review`: the review page over HTTP, on loopback only.

Every address starts with a secret token. Requests name rows, never files, so nothing else can be read.
"""

import json
import logging
import secrets
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
import waitress
from flask import Blueprint, Flask, Response, abort, request
from msgspec import Meta

from uctk.core.errors import UctkError
from uctk.core.files import PathLike
from uctk.core.pictures import encode_image, encode_preview
from uctk.core.records import Row, UInt8Array
from uctk.data.readers.limits import MAX_PIXELS
from uctk.review.session import RunSession, Session, slice_of
from uctk.review.sources import ProposedBatch, ScoredRun
from uctk.review.store import Store, login_name
from uctk.score.report.page import render
from uctk.score.results import Results
from uctk.settings import AuditSettings, ServeSettings

_LOOPBACK = "127.0.0.1"
_THUMBNAIL_SIDE = 480
_HEADERS = {
    "Cache-Control": "no-store",  # Patients' images stay out of the browser's folders.
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

T = TypeVar("T")
Name = Annotated[str, Meta(min_length=1, max_length=100)]


class Deciding(msgspec.Struct):
    targets: list[tuple[str, int | None]]
    verdict: Literal["accept", "reject", "fix"] | None
    reviewer: Name


def _body(kind: type[T]) -> T:
    return msgspec.json.decode(request.get_data(), type=kind)


def _json(value: object) -> Response:
    # A file's name may hold lone surrogates, which msgspec's encoder refuses.
    return Response(json.dumps(value, default=msgspec.to_builtins), mimetype="application/json")


def _png(pixels: UInt8Array) -> Response:
    return Response(encode_image(pixels, ".png"), mimetype="image/png")


def _number(name: str) -> int:
    return request.args.get(name, 0, type=lambda text: int(text[:12]))


def _target(session: Session) -> tuple[Row, int]:
    row = session.row(request.args["row"])
    return row, slice_of(row, _number("slice"))


def _as_in_masks_folder(labels: UInt8Array, session: Session) -> Response:
    return _png(labels * np.uint8(255) if len(session.source.classes) == 1 else labels)


def _add_deciding(routes: Blueprint, session: Session) -> None:
    def news() -> Response:
        return _json(session.news(_number("after")))

    def labels() -> UInt8Array:
        return session.labels(*_target(session), _number("correction"))

    @routes.get("/scan")
    def scan() -> Response:
        pixels = session.source.scan(*_target(session))
        if "small" not in request.args:
            return _png(pixels)
        return Response(encode_preview(pixels, _THUMBNAIL_SIDE), mimetype="image/jpeg")

    @routes.get("/mask")
    def mask() -> Response:
        return _as_in_masks_folder(labels(), session)

    @routes.get("/labels")
    def raw_labels() -> Response:
        """For the editor, since browsers may add noise to what a page reads back from a canvas."""
        return Response(labels().tobytes(), mimetype="application/octet-stream")

    @routes.get("/decisions")
    def decisions() -> Response:
        return news()

    @routes.post("/decisions")
    def decide() -> Response:
        deciding = _body(Deciding)
        session.decide(deciding.targets, deciding.verdict, deciding.reviewer)
        return news()

    @routes.post("/restore")
    def restore() -> Response:
        session.restore(_body(list[tuple[str, Annotated[int, Meta(ge=0, lt=2**53)]]]))
        return news()

    @routes.post("/correction")
    def correct() -> Response:
        session.correct(
            *_target(session), request.get_data(), msgspec.convert(request.args["reviewer"], Name)
        )
        return news()


def _add_run(routes: Blueprint, session: RunSession) -> None:
    @routes.get("/entropy")
    def entropy() -> Response:
        return _png(session.source.entropy(*_target(session)))

    @routes.get("/truth")
    def truth() -> Response:
        return _as_in_masks_folder(session.source.truth(*_target(session)), session)

    @routes.get("/entropy-by-slice")
    def entropy_by_slice() -> Response:
        return _json(session.source.entropy_by_slice(_target(session)[0]))

    @routes.get("/figures/<name>")
    def figure(name: str) -> Response:
        if f"figures/{name}" not in session.source.figures:
            abort(404)
        return Response((session.source.folder / "figures" / name).read_bytes(), mimetype="image/png")

    @routes.post("/table")
    def take_in_table() -> Response:
        return _json(session.take_in(request.get_data(), _number("saved"), request.args["reviewer"][:100]))

    @routes.post("/audit")
    def open_audit() -> Response:
        session.open_audit(_body(AuditSettings))
        return _json(None)

    @routes.post("/audit/step")
    def audit_step() -> Response:
        return _json(session.audit_step(request.args["tab"]))

    @routes.post("/audit/leave")
    def leave_audit() -> Response:
        session.leave_audit(request.args["tab"])
        return _json(None)

    @routes.post("/publish")
    def publish() -> Response:
        session.publish()
        return _json(None)

    @routes.get("/audit/forecast")
    def forecast() -> Response:
        return _json(session.forecast())


def _guard(token: str) -> None:
    """Another site can neither reach the server under a name of its own, nor post to it."""
    if request.host.rsplit(":", 1)[0] not in (_LOOPBACK, "localhost"):
        abort(403)
    origin = request.headers.get("Origin")
    if origin != f"http://{request.host}" and (origin is not None or request.method not in ("GET", "HEAD")):
        abort(403)
    if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
        abort(403, "Open the whole address that `uctk review` printed. It is new at each start.")


def make_app(session: Session, token: str, reviewer: str) -> Flask:
    app = Flask(__name__, static_folder=None)
    routes = Blueprint("review", __name__, url_prefix=f"/{token}")

    @routes.get("/")
    def page() -> Response:
        session.refresh()
        source = session.source
        served = {"reviewer": reviewer, "is_run": isinstance(source, ScoredRun)}
        parts = render(source.rows, source.run, source.metrics, source.figures, served)
        return Response("".join(parts).encode(errors="backslashreplace"), mimetype="text/html")

    _add_deciding(routes, session)
    if isinstance(session, RunSession):
        _add_run(routes, session)
    app.register_blueprint(routes)
    app.before_request(lambda: _guard(token))

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(UctkError)
    @app.errorhandler(OSError)
    @app.errorhandler(msgspec.MsgspecError)
    def explain(error: Exception) -> Response:
        status = 400 if isinstance(error, msgspec.MsgspecError) else 409
        return Response(str(error).encode(errors="backslashreplace"), status, mimetype="text/plain")

    return app


class ReviewServer:
    """Listens once it is made. Use it in a `with` block, and call `run`."""

    def __init__(self, source: ScoredRun | ProposedBatch, settings: ServeSettings = ServeSettings()) -> None:
        store = Store(source.folder)
        self._session = RunSession(source, store) if isinstance(source, ScoredRun) else Session(source, store)
        token = secrets.token_urlsafe(24)
        app = make_app(self._session, token, settings.reviewer or login_name())
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page of pictures always queues.
        try:
            self._server = waitress.create_server(
                app, host=_LOOPBACK, port=settings.port, threads=8, max_request_body_size=MAX_PIXELS + 1
            )
        except OSError as error:
            self.__exit__()
            raise UctkError(
                f"Port {settings.port} cannot be used: {error.strerror}. Leave out --port to take a free one."
            ) from error
        self.address = f"http://{_LOOPBACK}:{self._server.effective_port}/{token}/"

    def __enter__(self) -> "ReviewServer":
        return self

    def __exit__(self, *_: object) -> None:
        with self._session.store:
            self._session.close()

    def run(self) -> None:
        """Until Ctrl-C."""
        try:
            self._server.run()
        finally:
            self._server.close()


def serve_review(
    out: PathLike, ready: Callable[[str], object], settings: ServeSettings = ServeSettings()
) -> None:
    """Serve a scored OUT until Ctrl-C. `ready` is given the page's address."""
    with ReviewServer(ScoredRun(Results(out)), settings) as server:
        ready(server.address)
        server.run()
