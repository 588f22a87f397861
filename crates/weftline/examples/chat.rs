//! Streams one reply: `cargo run -p weftline --example chat -- MODEL "A question"`.

use std::error::Error;
use std::io::{Write, stdout};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or_else(|| "HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let question = arguments.next().unwrap_or_else(|| "Why is the sky blue?".into());

    let model = weftline::Model::open(name)?;
    eprintln!("running on {}", model.device());
    for piece in model.chat(question).max_tokens(200).stream()? {
        print!("{}", piece?.text());
        stdout().flush()?;
    }
    println!();
    Ok(())
}
