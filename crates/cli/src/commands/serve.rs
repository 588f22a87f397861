//! `weftline serve`: serves a model over HTTP.

use std::net::TcpListener;
use std::num::NonZero;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use weftline_server::Server;

use crate::deciding::{HeadFlag, ProfileFlag};
use crate::load::{DraftFlags, LoadFlags, ModelName, TemplateFlag};
use crate::output;

/// Serve a model through OpenAI's HTTP API
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weftline serve HuggingFaceTB/SmolLM2-135M-Instruct
  WEFTLINE_API_KEY=secret weftline serve model.gguf --host 0.0.0.0 --allow-host llm.example")]
pub struct Serve {
    #[command(flatten)]
    model: ModelName,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What requests and replies call the model [default: MODEL, without any folders]
    #[arg(long)]
    name: Option<String>,
    /// Require this key as a bearer token
    #[arg(long, value_name = "KEY", env = "WEFTLINE_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Answer web pages from this origin, or * for any; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Answer requests for this host name, or * for any; may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most sequences in one batch (continuous batching)
    #[arg(long, value_name = "N", default_value = "32")]
    parallel: NonZero<u32>,
    /// How many more requests may wait before new ones get status 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    queue: usize,
    /// The most bytes in a request's body
    #[arg(long, value_name = "BYTES", default_value_t = 8 << 20)]
    body_limit: usize,
    /// How long a connection may be idle, or take to send a request's headers
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    header_timeout: NonZero<u64>,
    /// How long a client may read nothing of a response before its replies are cancelled
    #[arg(long, value_name = "SECONDS", default_value = "30")]
    write_timeout: NonZero<u64>,
    /// How long open requests may take after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    drain_timeout: u64,
    #[command(flatten)]
    template: TemplateFlag,
    #[command(flatten)]
    profile: ProfileFlag,
    #[command(flatten)]
    heads: HeadFlag,
    #[command(flatten)]
    draft: DraftFlags,
    #[command(flatten)]
    load: LoadFlags,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let builder =
            self.model.builder_with(self.load.options()?).parallel(self.parallel.get()).queue(self.queue);
        let builder = self.template.apply(self.draft.apply(builder)?)?;
        let profile = self.profile.read()?;
        let heads = self.heads.read()?;
        // The port is bound before the model loads, so that a port in use is reported at once.
        let listener = TcpListener::bind((&*self.host, self.port))
            .with_context(|| format!("choose another --host or --port than {}:{}", self.host, self.port))?;
        let address = listener.local_addr()?;
        let model = self.model.open(builder)?;
        if let Err(error) = model.template() {
            output::note(format_args!("chat requests will be refused: {error}"));
        }

        let decider = heads.add_to(model.decider().profile(profile))?;
        let mut server = Server::new(model, self.name.unwrap_or_else(|| self.model.short_name()))
            .decider(decider)
            .body_limit(self.body_limit)
            .header_timeout(Duration::from_secs(self.header_timeout.get()))
            .write_timeout(Duration::from_secs(self.write_timeout.get()))
            .drain_timeout(Duration::from_secs(self.drain_timeout))
            .allow_host(&self.host);
        for host in &self.allow_host {
            server = server.allow_host(host);
        }
        for origin in &self.allow_origin {
            server = server.allow_origin(origin);
        }
        match &self.api_key {
            Some(key) => server = server.api_key(key),
            None if address.ip().is_loopback() => {}
            None => output::note("anyone who can reach this address can use the model; see --api-key"),
        }
        output::note(format_args!("listening on http://{address}"));
        Ok(server.run(listener)?)
    }
}
