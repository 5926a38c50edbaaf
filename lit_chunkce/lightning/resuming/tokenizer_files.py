"""A tokenizer as it was trained with, as the files that ``AutoTokenizer`` opens, packed for a checkpoint."""

import hashlib
import itertools
import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SAMPLE = "The quick Fox's 12345 jumps,  over\n\n\tthe caf\u00e9 (cafe\u0301, \ufb01n). "


def vocabulary_hash(tokenizer: Any) -> str | None:
    """None for what is no tokenizer of ``tokenizers`` or transformers."""
    if not hasattr(tokenizer, "get_vocab"):
        return None
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()


def sample_hash(tokenizer: Any) -> str | None:
    """Of a sample's tokens, which tell tokenizers apart that share a vocabulary but merge or normalize otherwise."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        return None
    from lit_chunkce.data.tokenizer import TokenizerView

    view = TokenizerView(backend)  # which neither pads nor cuts, and has no dropout
    text = _SAMPLE + view.backend.decode(list(range(0, view.vocab_size, view.vocab_size // 2000 + 1)))
    return hashlib.sha256(json.dumps(view.backend.encode(text).ids).encode()).hexdigest()


def with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """A chat template, or a dict of them, in which ``variables`` hold unless the caller gives others."""
    if isinstance(template, dict):
        return {name: with_defaults(one, variables) for name, one in template.items()}
    # The line break after a block tag is not rendered.
    lines = [
        f"{{% if {name} is not defined or {name} is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    ]
    return template and "".join(line for line in lines if line not in template) + template


def pack_tokenizer(tokenizer: Any, used: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each file's compressed bytes. ``used`` is the data module's ``identity()``, or empty."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer.save_pretrained(folder)
        elif hasattr(tokenizer, "to_str"):  # a bare tokenizer, which needs no transformers
            tokenizer.save(str(folder / "tokenizer.json"))
            named = {"bos_token": used.get("bos_token"), "eos_token": used.get("end_token")}
            config = {"tokenizer_class": "PreTrainedTokenizerFast"} | {key: one for key, one in named.items() if one}
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
            if used.get("chat_template"):
                (folder / "chat_template.jinja").write_bytes(used["chat_template"].encode())
        for file in folder.rglob("*.jinja"):
            file.write_bytes(with_defaults(file.read_bytes().decode(), used.get("chat_template_kwargs", {})).encode())
        if used.get("has_texts") and not used.get("has_chats"):  # a chat starts as its template says
            _start_with(folder / "tokenizer.json", used["start_ids"])
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {name: torch.frombuffer(bytearray(zlib.compress(data)), dtype=torch.uint8) for name, data in files.items()}


def unpack_tokenizer(files: Mapping[str, Tensor], folder: Path) -> None:
    for name, packed in files.items():
        file = (folder / name).resolve()
        if not file.is_relative_to(folder.resolve()):
            raise ValueError(f"The checkpoint's tokenizer has the file {name!r}, which lies outside the export.")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(zlib.decompress(packed.cpu().numpy().tobytes()))


def _start_with(file: Path, ids: list[int]) -> None:
    """Make the saved tokenizer put these tokens before a text, as training did."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(file))
    sample = tokenizer.encode("a")
    added = itertools.takewhile(lambda pair: pair[1], zip(sample.ids, sample.special_tokens_mask, strict=True))
    if [token for token, _ in added] != ids:
        start = {"id": "start", "ids": ids, "tokens": [tokenizer.id_to_token(token) for token in ids]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", "start $A $B:1", [start])
        tokenizer.save(str(file))
