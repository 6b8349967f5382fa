"""The PDFs that a step is given."""

import logging
import re
from io import BytesIO
from typing import NamedTuple

import pybase64

from fullstop.errors import TemplateError
from fullstop.rules import sandbox

_REMOTE = re.compile(r"(https?|gs)://\S+$")
# Browsers and tools label a PDF in several ways, so only its bytes decide.
_DATA_URL = re.compile(r"data:[^,]{0,300};base64,")


class Pdf(NamedTuple):
    url: str
    # None for a URL, which goes to the provider and is never fetched.
    pages: int | None


def is_url(text: str) -> bool:
    return bool(_REMOTE.match(text) or _DATA_URL.match(text))


def read(url: str) -> Pdf:
    """Raises TemplateError for anything but a URL or a PDF that can be opened."""
    if _REMOTE.match(url):
        return Pdf(url, None)
    if not (head := _DATA_URL.match(url)):
        raise TemplateError(f"{url[:40]!r} is neither a base64 data URL of a PDF nor an http(s) URL")
    sandbox.leave_the_loop()
    encoded = "".join(url[head.end() :].split())
    try:
        data = pybase64.b64decode(encoded, validate=True)
    except ValueError:
        raise TemplateError("the file is not whole base64") from None
    return Pdf(f"data:application/pdf;base64,{encoded}", _pages(data))


def _pages(data: bytes) -> int:
    if b"%PDF-" not in data[:1024]:
        raise TemplateError(f"the file is not a PDF: it starts {data[:20]!r}")
    # It is slow to import, and most rules have no files.
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # Its warnings quote the file.
    try:
        pages = len(pypdf.PdfReader(BytesIO(data)).pages)
    except pypdf.errors.FileNotDecryptedError:
        raise TemplateError("the PDF needs a password; send a copy without one") from None
    except Exception as error:  # A damaged file raises many kinds.
        raise TemplateError(f"the PDF is cut off or damaged ({str(error)[:100]})") from None
    if not pages:
        raise TemplateError("the PDF has no pages")
    return pages
