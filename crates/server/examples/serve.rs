//! Serves a model on port 8080 until Ctrl-C.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).ok_or("usage: serve MODEL")?;
    let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
    let model = weftline::Model::open(name.as_str())?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(weftline_server::Server::new(model, name).run(listener)?)
}
