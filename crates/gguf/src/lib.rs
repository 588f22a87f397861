//! Read and write GGUF model files and their block formats.
