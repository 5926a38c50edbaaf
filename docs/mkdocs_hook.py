"""Build the site from the repository's root, so that a link works the same there as in a checkout."""

import re
from pathlib import Path

import griffe
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent


def on_files(files, config):
    """The pages, and the files that they link to."""
    pages = {*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")}
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([\w./-]+)", page.read_text("utf-8"))]
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in sorted(pages | {link.resolve() for link in links if link.is_file()}):
        files.append(File(path.relative_to(ROOT).as_posix(), str(ROOT), config.site_dir, config.use_directory_urls))
    return files


def on_page_content(html, page, config, files):
    if page.file.src_uri == "docs/reference.md":
        package = config.plugins["mkdocstrings"].get_handler("python")
        public = package.collect("lit_chunkce", package.get_options({})).exports
        if missing := [name for name in public if f'id="lit_chunkce.{name}"' not in html]:
            raise PluginError(f"The reference lacks {missing}. Each public name needs a docstring.")
    return html


class Doctests(griffe.Extension):
    """griffe shows doctests as code only under the heading "Examples"."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
