//! An OpenAI-style server on loopback that replies as a test scripts it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// One completion request, and the connection to answer it on.
pub struct Exchange {
    pub head: String,
    pub prompt: String,
    connection: TcpStream,
    received: Instant,
    has_status: bool,
}

impl Exchange {
    /// Waits until `milliseconds` after the request came.
    pub fn at(&mut self, milliseconds: u64) -> &mut Self {
        thread::sleep(Duration::from_millis(milliseconds).saturating_sub(self.received.elapsed()));
        self
    }

    pub fn status(&mut self, code: u16) -> &mut Self {
        self.has_status = true;
        self.write(format!("HTTP/1.1 {code} Scripted\r\nconnection: close\r\n\r\n").as_bytes())
    }

    pub fn write(&mut self, bytes: &[u8]) -> &mut Self {
        if !self.has_status {
            self.status(200);
        }
        // The client may have given up, which some tests are about.
        let _ = self.connection.write_all(bytes);
        self
    }

    pub fn data(&mut self, data: Value) -> &mut Self {
        self.write(format!("data: {data}\n\n").as_bytes())
    }

    pub fn delta(&mut self, key: &str, text: &str) -> &mut Self {
        self.data(json!({"choices": [{"delta": {key: text}}]}))
    }

    /// `count` chunks, `gap` milliseconds apart, the first at `first`.
    pub fn chunks(&mut self, first: u64, gap: u64, count: u64) -> &mut Self {
        (0..count).fold(self, |exchange, index| exchange.at(first + index * gap).delta("content", "word "))
    }

    pub fn finish(&mut self, reason: &str, usage: Value) {
        self.data(json!({"choices": [{"delta": {}, "finish_reason": reason}]}));
        self.data(json!({"choices": [], "usage": usage})).write(b"data: [DONE]\n\n");
    }
}

/// Serves `script` until the tests end, and returns the URL.
pub fn serve(script: impl Fn(&mut Exchange) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // The standard backlog of 128 drops part of a larger burst, which then connects a second late.
    #[allow(unsafe_code, reason = "std cannot set a backlog")]
    // SAFETY: the descriptor is that of a listening socket, which stays open.
    unsafe {
        libc::listen(std::os::fd::AsRawFd::as_raw_fd(&listener), 1024)
    };
    let url = format!("http://{}", listener.local_addr().unwrap());
    let script = Arc::new(script);
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let script = Arc::clone(&script);
            thread::spawn(move || receive(connection).iter_mut().for_each(&*script));
        }
    });
    url
}

/// The completion request on `connection`. Any other request gets a 404.
fn receive(connection: TcpStream) -> Option<Exchange> {
    connection.set_nodelay(true).ok()?;
    let mut reader = BufReader::new(connection);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let body: Value = serde_json::from_slice(&body).unwrap_or_default();
    let prompt = body["messages"][0]["content"].as_str().unwrap_or_default().to_owned();
    let mut exchange = Exchange {
        head: head.join("\n"),
        prompt,
        connection: reader.into_inner(),
        received: Instant::now(),
        has_status: false,
    };
    if !exchange.head.starts_with("POST /v1/chat/completions ") {
        exchange.status(404);
        return None;
    }
    Some(exchange)
}
