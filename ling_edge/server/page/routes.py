"""The routes that serve the chat page and its files."""

from pathlib import Path

from fastapi import FastAPI, HTTPException
from fastapi.responses import Response

FOLDER = Path(__file__).with_name("static")

# These are not asked of `mimetypes`, since some systems call scripts plain text and browsers then refuse them.
MEDIA_TYPES = {".css": "text/css", ".html": "text/html", ".js": "text/javascript", ".svg": "image/svg+xml"}

# The page may run its own files and call its own server, and nothing else. Trusted Types make the browser refuse
# every way of turning a string into markup or script, so a mistake in the page cannot let the model's text run.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)

HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A link in a reply must not reach a name server before it is clicked.
    "Cache-Control": "no-cache",  # An upgrade must not leave a browser with modules of two versions.
}


def add_page(app: FastAPI) -> None:
    """Serves the page at `/` and its files under `/page/`. They hold no secret, so they need no key."""
    files = [file for file in FOLDER.rglob("*") if file.suffix in MEDIA_TYPES]
    contents = {file.relative_to(FOLDER).as_posix(): file.read_bytes() for file in files}

    def respond(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], media_type=MEDIA_TYPES[Path(name).suffix], headers=HEADERS)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        return respond("index.html")

    @app.api_route("/page/{name:path}", methods=["GET", "HEAD"])
    async def page_file(name: str) -> Response:
        return respond(name)
