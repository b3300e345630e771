"""Builds the text of a tokenizer.json from bytes alone, from one of Meta's tokenizer.model files, or GPT-2's."""

import base64
import binascii
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from trainer.errors import InputError
from trainer.storage.filekind import refuse_lfs_pointer

LLAMA3_BOS_EOS = ("<|begin_of_text|>", "<|end_of_text|>")
# Neither the pattern that splits words nor the special tokens are in Llama 3's file.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL = [
    *LLAMA3_BOS_EOS,
    *(f"<|{name}|>" for name in ("reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id")),
    *(f"<|{name}|>" for name in ("reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id")),
    "<|python_tag|>",
    *(f"<|reserved_special_token_{number}|>" for number in range(3, 248)),
]
_PROBE = "  The qu\N{LATIN SMALL LIGATURE FI}ck fox's 1234 tails,\n\n\tand    ภาษาไทย \N{SNAKE} "


def byte_level() -> str:
    """Builds the bytes tokenizer. Ids 0 to 255 are the bytes of UTF-8; 256 and 257 begin and end a document."""
    engine = _byte_level_engine({bytes([byte]): byte for byte in range(256)})
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _finish(engine, list(LLAMA3_BOS_EOS), LLAMA3_BOS_EOS[0])


def from_model_file(path: Path, *, added: Mapping[int, AddedToken]) -> str:
    """`added` has the tokens that a config lists. They take the place of Llama 3's, which are not in its file."""
    refuse_lfs_pointer(content := path.read_bytes(), path)
    try:
        pairs = (line.split() for line in content.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip())
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    except (ValueError, binascii.Error):
        return _from_sentencepiece(content, path)
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise InputError(f"{path} is not a whole Llama 3 tokenizer.model: it lacks some tokens.")
    engine = _byte_level_engine(ranks)
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_LLAMA3_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    if added and min(added) == len(ranks):
        gaps = (AddedToken(f"<|reserved_token_{index}|>", special=True) for index in range(len(ranks), max(added) + 1))
        engine.add_tokens([added.get(index, gap) for index, gap in enumerate(gaps, len(ranks))])
        has_begin = engine.token_to_id(LLAMA3_BOS_EOS[0]) is not None
        return _finish(engine, [], LLAMA3_BOS_EOS[0]) if has_begin else engine.to_str()
    return _finish(engine, _LLAMA3_SPECIAL, LLAMA3_BOS_EOS[0])


def from_vocab_and_merges(path: Path, tokenizer_class: str) -> str:
    """Reads a vocab.json and the merges.txt beside it. How they split words is up to the class, and we know GPT-2's."""
    if not tokenizer_class.startswith("GPT2"):
        raise InputError(f"{path} is of a {tokenizer_class}. Give its tokenizer.json, which save_pretrained writes.")
    try:
        engine = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"Cannot read {path} and the merges.txt beside it: {error}.") from error
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return engine.to_str()


def _byte_level_engine(ranks: Mapping[bytes, int]) -> Tokenizer:
    # A tokenizer.json writes each byte as a printable character: itself where it is one, else one from 256 up.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - printable))}
    vocabulary = {token.decode("latin-1").translate(stand_ins): rank for token, rank in ranks.items()}
    engine = Tokenizer(models.BPE(vocabulary, _merges(vocabulary), ignore_merges=True))
    engine.decoder = decoders.ByteLevel()
    return engine


def _merges(priority: Mapping[str, float]) -> list[tuple[str, str]]:
    """Lists each pair that makes a token, by that token's rank.

    Meta's files rank tokens, and a tokenizer.json pairs.
    """
    pairs = [(token[:cut], token[cut:]) for token in priority for cut in range(1, len(token))]
    known = [(left, right) for left, right in pairs if left in priority and right in priority]
    return sorted(known, key=lambda pair: (priority[pair[0] + pair[1]], -len(pair[0])))


def _from_sentencepiece(content: bytes, path: Path) -> str:
    from sentencepiece import SentencePieceProcessor

    try:
        original = SentencePieceProcessor(model_proto=content)
    except RuntimeError as error:
        raise InputError(f"{path} is neither Llama 3's nor Llama 2's kind of tokenizer.model.") from error
    pieces = {original.id_to_piece(index): index for index in range(original.vocab_size())}
    special = [piece for piece, index in pieces.items() if original.is_control(index) or original.is_unknown(index)]
    ordinary = {piece: index for piece, index in pieces.items() if piece not in special and not original.is_byte(index)}
    merges = _merges({piece: -original.get_score(index) for piece, index in ordinary.items()})
    unknown = original.id_to_piece(original.unk_id())
    engine = Tokenizer(models.BPE(pieces, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    engine.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    probe = _PROBE + "".join(list(ordinary)[::7]).replace("▁", " ")
    if original.bos_id() < 0 or engine.encode(probe).ids != original.encode(probe):
        raise InputError(
            f"{path} is a SentencePiece model with other settings than Llama 2's. Give its tokenizer.json."
        )
    return _finish(engine, special, original.id_to_piece(original.bos_id()))


def _finish(engine: Tokenizer, special: list[str], begin: str) -> str:
    engine.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    engine.post_processor = processors.TemplateProcessing(
        f"{begin} $A", special_tokens=[(begin, engine.token_to_id(begin))]
    )
    return engine.to_str()
