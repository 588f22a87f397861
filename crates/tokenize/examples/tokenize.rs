//! Prints the tokens of standard input, and how long loading and encoding took.
//!
//!     echo "Hello there" | cargo run -p weftline-tokenize --example tokenize -- model.gguf

use std::error::Error;
use std::io::{read_to_string, stdin};
use std::time::Instant;

use weftline_gguf::Gguf;
use weftline_tokenize::{Markers, Tokenizer, TokenizerFiles};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).ok_or("give a GGUF file or a tokenizer.json")?;
    let text = read_to_string(stdin())?;

    let start = Instant::now();
    let tokenizer = if path.ends_with(".json") {
        Tokenizer::from_files(&TokenizerFiles::new(&std::fs::read_to_string(path)?))?
    } else {
        Tokenizer::from_gguf(Gguf::open(path)?.metadata())?
    };
    eprintln!("loaded {} tokens in {:.0?}", tokenizer.vocab_size(), start.elapsed());

    let start = Instant::now();
    let encoding = tokenizer.encode_with(&text, Markers::Anywhere);
    eprintln!("encoded {} bytes in {:.0?}", text.len(), start.elapsed());

    for (id, range) in encoding.ids.iter().zip(encoding.offsets) {
        println!("{id}\t{range:?}\t{:?}", &text[range.clone()]);
    }
    Ok(())
}
