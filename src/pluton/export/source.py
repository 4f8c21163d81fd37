"""The model that is exported."""

from dataclasses import dataclass
from functools import cached_property

from tokenizers import Tokenizer

from pluton.chat.files import ChatFiles
from pluton.chat.renderer import ChatRenderer
from pluton.model.config import ModelConfig


@dataclass(frozen=True)
class ExportSource:
    config: ModelConfig
    files: ChatFiles
    chat: ChatRenderer | None  # a base model may have no template

    @property
    def stop_tokens(self) -> list[int]:
        """The stop token ids, with the end-of-turn token first."""
        return self.chat.stop_tokens if self.chat else self.files.eos_token_ids

    @property
    def stop_texts(self) -> list[str]:
        return [self.tokenizer.decode([t], skip_special_tokens=False) for t in self.stop_tokens]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Unlike `ChatTokenizer`, it parses control tokens in any text, as other tools do."""
        tokenizer = Tokenizer.from_str(self.files.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
