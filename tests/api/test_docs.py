"""The code on the manual's pages runs, and their links lead somewhere."""

import collections
import pathlib
import re
import urllib.parse

import jax
import pytest

import jsampler
from tests.cases import thorough

ROOT = pathlib.Path(__file__).parents[2]
DOCS = sorted(ROOT.glob("docs/**/*.md"))
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
ANY_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
MODEL_OF = {"docs/tutorial.md": "openai-community/gpt2"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def require_model(name):
    """Skips the test if transformers is missing, or the model is neither in the cache nor within reach."""
    pytest.importorskip("transformers")
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")


def code_of(page):
    return "\n".join(BLOCK.findall(page.read_text("utf-8")))


@pytest.mark.parametrize("page", [ROOT / "README.md", *thorough(*filter(code_of, DOCS))], ids=name_of)
def test_page(page):
    """A page's blocks share their names, and check themselves with assertions."""
    code = code_of(page)
    for module in {"torch", "transformers"} & set(re.findall(r"^(?:import|from) (?:jsampler\.)?(\w+)", code, re.M)):
        pytest.importorskip(module)
    if name_of(page) in MODEL_OF:
        require_model(MODEL_OF[name_of(page)])
    assert "assert " in code
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # As a reader has JAX.
        exec(compile(code, f"<{name_of(page)}>", "exec"), {})


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/reference/api.md").read_text("utf-8")
    assert [name for name in jsampler.__all__ if not re.search(rf"\b{name}\b", reference)] == []


def prose_of(page):
    return ANY_BLOCK.sub("", page.read_text("utf-8"))


def anchors_of(page):
    """As GitHub makes them from the headings. One that repeats gets a number."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.+)", prose_of(page), re.M):
        words = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def broken_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose_of(page))
    for link in re.findall(r"\]\(([^)\s]+)", without_code):
        url = urllib.parse.urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / urllib.parse.unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors_of(target)):
            yield link


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *DOCS], ids=name_of)
def test_links(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# Top-p, and `min_p`\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = "other.md", "other.md#top-p-and-min_p", "other.md#twice-1", "#here", "https://example.org/a.md"
    bad = ["gone.md", "other.md#twice-2", "other.md#comment", "#twice"]
    page = tmp_path / "page.md"
    page.write_text("# Here\n`f[0](x)` " + " ".join(f"[`a` link]({link})" for link in (*good, *bad)))
    assert list(broken_links(page)) == bad
