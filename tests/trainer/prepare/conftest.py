from tests.support.prepared_chats import chat_tokenizer  # noqa: F401
