"""Font fallback for characters that matplotlib's default font lacks, such as Chinese, Japanese and Korean."""

import logging
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

logger = logging.getLogger(__name__)

_DEFAULT_FAMILY = "DejaVu Sans"


def apply_font_fallback(text: Text) -> None:
    """Renders `text` verbatim with any installed font that has its glyphs. Missing glyphs become `U+XXXX`."""
    families = {character: _find_family(character) for character in text.get_text()}
    text.set_text("".join(char if families[char] else f"U+{ord(char):04X} " for char in text.get_text()))
    text.set_fontfamily([*dict.fromkeys([_DEFAULT_FAMILY, *filter(None, families.values())])])
    text.set_parse_math(False)  # text between two `$` is not parsed as mathtext


@cache
def _find_family(character: str) -> str | None:
    if character.isascii() or FT2Font(font_manager.findfont(_DEFAULT_FAMILY)).get_char_index(ord(character)):
        return _DEFAULT_FAMILY
    # Scans the system fonts, because matplotlib's on-disk font cache omits recently installed fonts.
    for path in sorted(
        font_manager.findSystemFonts(), key=lambda path: ("Sans" not in path, "Regular" not in path, path)
    ):
        with suppress(RuntimeError, OSError):  # raised for unsupported files, such as bitmap fonts
            if (font := FT2Font(path)).get_char_index(ord(character)):
                _register_font(path)
                return font.family_name
    _warn_missing_font()
    return None


@cache
def _register_font(path: str) -> None:
    font_manager.fontManager.addfont(path)


@cache  # warns once per process
def _warn_missing_font() -> None:
    logger.warning(
        "No installed font supports some characters, so their code points are drawn. For CJK, install Noto CJK."
    )
