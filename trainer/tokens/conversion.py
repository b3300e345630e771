"""Builds the text of a tokenizer.json from bytes alone, from one of Meta's tokenizer.model files, or GPT-2's."""

import base64
import binascii
import codecs
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trainer.errors import InputError
from trainer.storage.filekind import refuse_lfs_pointer

_LLAMA3_BEGIN = "<|begin_of_text|>"
LLAMA3_BOS_EOS = (_LLAMA3_BEGIN, "<|end_of_text|>")
# Neither the pattern that splits words nor the special tokens are in Llama 3's file.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL = [
    *LLAMA3_BOS_EOS,
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|reserved_special_token_2|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
    *(f"<|reserved_special_token_{number}|>" for number in range(3, 248)),
]
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_STAND_INS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_PROBE = "  The qu\N{LATIN SMALL LIGATURE FI}ck fox's 1234 tails,\n\n\tand    ภาษาไทย \N{SNAKE} "


def spell_bytes(token: bytes) -> str:
    """Writes bytes as a byte-level vocabulary does: each as itself if that is printable, else as one from 256 up."""
    return token.decode("latin-1").translate(_STAND_INS)


def byte_level() -> str:
    """Builds the bytes tokenizer. Ids 0 to 255 are the bytes of UTF-8; 256 and 257 begin and end a document."""
    engine = _byte_level_engine({bytes([byte]): byte for byte in range(256)})
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _finish(engine, list(LLAMA3_BOS_EOS), _LLAMA3_BEGIN)


def from_model_file(path: Path, *, added: Mapping[int, AddedToken]) -> str:
    """Converts Llama 3's or Llama 2's kind of tokenizer.model.

    `added` has the tokens that a config lists. They take the place of Llama 3's, which are not in its file.
    """
    content = path.read_bytes()
    refuse_lfs_pointer(content, path)
    ranks = _parse_ranks(content)
    if ranks is None:
        return _from_sentencepiece(content, path)
    return _from_ranks(ranks, added, path)


def from_vocab_and_merges(path: Path, tokenizer_class: str) -> str:
    """Reads a vocab.json and the merges.txt beside it. How they split words is up to the class, and we know GPT-2's."""
    if not tokenizer_class.startswith("GPT2"):
        raise InputError(f"{path} is of a {tokenizer_class}. Give its tokenizer.json, which save_pretrained writes.")
    try:
        engine = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"Cannot read {path} and the merges.txt beside it: {error}.") from error
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine.to_str()


def _parse_ranks(content: bytes) -> dict[bytes, int] | None:
    """Reads Llama 3's format, in which each line has a token in base64 and its rank. Returns None for any other."""
    ranks = {}
    try:
        for line in content.removeprefix(codecs.BOM_UTF8).splitlines():
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
    except (ValueError, binascii.Error):
        return None
    return ranks


def _from_ranks(ranks: Mapping[bytes, int], added: Mapping[int, AddedToken], path: Path) -> str:
    has_each_rank = sorted(ranks.values()) == list(range(len(ranks)))
    has_each_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not (has_each_rank and has_each_byte):
        raise InputError(f"{path} is not a whole Llama 3 tokenizer.model: it lacks some tokens.")
    engine = _byte_level_engine(ranks)
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_LLAMA3_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    first_free_id = len(ranks)
    if not added or min(added) != first_free_id:
        return _finish(engine, _LLAMA3_SPECIAL, _LLAMA3_BEGIN)

    tokens = []
    for index in range(first_free_id, max(added) + 1):
        filler = AddedToken(f"<|reserved_token_{index}|>", special=True)  # It keeps the later tokens at their ids.
        tokens.append(added.get(index, filler))
    engine.add_tokens(tokens)
    if engine.token_to_id(_LLAMA3_BEGIN) is None:
        return engine.to_str()
    return _finish(engine, [], _LLAMA3_BEGIN)


def _byte_level_engine(ranks: Mapping[bytes, int]) -> Tokenizer:
    vocabulary = {spell_bytes(token): rank for token, rank in ranks.items()}
    engine = Tokenizer(models.BPE(vocabulary, merges_of(vocabulary), ignore_merges=True))
    engine.decoder = decoders.ByteLevel()
    return engine


def merges_of(priority: Mapping[str, float]) -> list[tuple[str, str]]:
    """Lists each pair that makes a token, by that token's rank. A tokenizer.json ranks pairs, and not tokens."""
    pairs = [(token[:cut], token[cut:]) for token in priority for cut in range(1, len(token))]
    known = [(left, right) for left, right in pairs if left in priority and right in priority]
    return sorted(known, key=lambda pair: (priority[pair[0] + pair[1]], -len(pair[0])))


def _from_sentencepiece(content: bytes, path: Path) -> str:
    """Converts Llama 2's kind of file, and checks on a trial text that the result gives the original's ids."""
    from sentencepiece import SentencePieceProcessor

    try:
        original = SentencePieceProcessor(model_proto=content)
    except RuntimeError as error:
        raise InputError(f"{path} is neither Llama 3's nor Llama 2's kind of tokenizer.model.") from error
    pieces = {original.id_to_piece(index): index for index in range(original.vocab_size())}
    special = [piece for piece, index in pieces.items() if original.is_control(index) or original.is_unknown(index)]
    ordinary = {piece: index for piece, index in pieces.items() if piece not in special and not original.is_byte(index)}
    merges = merges_of({piece: -original.get_score(index) for piece, index in ordinary.items()})
    unknown = original.id_to_piece(original.unk_id())
    engine = Tokenizer(models.BPE(pieces, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    some_words = "".join(list(ordinary)[::7]).replace("▁", " ")
    probe = _PROBE + some_words
    if original.bos_id() < 0 or engine.encode(probe).ids != original.encode(probe):
        raise InputError(
            f"{path} is a SentencePiece model with other settings than Llama 2's. Give its tokenizer.json."
        )
    return _finish(engine, special, original.id_to_piece(original.bos_id()))


def _finish(engine: Tokenizer, special: list[str], begin: str) -> str:
    """Adds the special tokens, makes the engine put `begin` before a text, and returns its tokenizer.json."""
    engine.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    engine.post_processor = processors.TemplateProcessing(
        f"{begin} $A", special_tokens=[(begin, engine.token_to_id(begin))]
    )
    return engine.to_str()
