//! Text to token ids and back, from GGUF metadata or tokenizer.json.
