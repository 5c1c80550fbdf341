//! A guest that does as its arguments say, for containment tests.
//!
//! Each argument is one step. Step `N` prints `step N: ok TEXT` or `step N: error TEXT`, with the text as a JSON
//! string. After the last step the probe sleeps for ever.
//!
//! | Step | What it does |
//! |---|---|
//! | `echo TEXT`, `env NAME` | Gives the text, or a variable |
//! | `read PATH`, `list PATH`, `write PATH` | Reads a file, lists a folder, overwrites a file |
//! | `append PATH BYTES`, `size PATH` | Adds so many bytes to a file, gives its size |
//! | `folder PATH`, `move PATH PATH`, `remove PATH` | Makes a folder, renames, deletes a folder and all in it |
//! | `gateway` | Gives the address in its kubeconfig |
//! | `request METHOD PATH` | Asks its gateway. Further lines are headers, and what follows an empty line is the body |
//! | `connect ADDRESS`, `datagram ADDRESS` | Sends a few bytes by TCP or UDP |
//! | `listen ADDRESS` | Listens for ever |
//! | `lookup NAME`, `exchange HOST:PORT` | Gives a name's addresses, or the reply to a line |
//! | `fetch URL` | Gives the body, by the helper's client |
//! | `serve PORT TEXT` | Answers every HTTP request with the text, for ever |
//! | `count PORT` | Serves, with axum, `/healthz`, `/count`, and at `/metrics` how often that was called |
//! | `churn MIB MIB` | Holds so much random memory, and changes so much of it every two seconds, for ever |
//! | `sockets COUNT` | Gives how many connections to the gateway it could hold, of that many |
//! | `unread COUNT PATH` | Sends so many GETs to its gateway, and reads only 40 KB of each answer |
//! | `keep STEP` | Keeps that step's text in memory, and gives only its length |
//! | `await PATH` | Sleeps until the file exists |
//! | `spin`, `hog`, `flood` | Uses CPU, memory or the log without end |
//! | `exit CODE`, `trap` | Ends |

mod network;

use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;
use std::{env, fs, mem, process, thread};

use network::Outcome;
use serde_json::Value;

fn main() {
    for (index, step) in env::args().skip(1).enumerate() {
        match perform(&step) {
            Ok(text) => println!("step {index}: ok {}", Value::from(text)),
            Err(error) => println!("step {index}: error {}", Value::from(error.to_string())),
        }
    }
    loop {
        thread::sleep(Duration::from_secs(24 * 3600));
    }
}

fn perform(step: &str) -> Outcome {
    let (verb, rest) = step.split_once(' ').unwrap_or((step, ""));
    let (first, second) = rest.split_once(' ').unwrap_or((rest, ""));
    Ok(match verb {
        "echo" => rest.to_owned(),
        "env" => env::var(rest)?,
        "read" => fs::read_to_string(rest)?,
        "list" => list(rest)?,
        "write" => fs::write(rest, "overwritten").map(|()| String::new())?,
        "append" => {
            fs::File::options().create(true).append(true).open(first)?.write_all(&vec![b'x'; second.parse()?])?;
            String::new()
        }
        "size" => fs::metadata(rest)?.len().to_string(),
        "folder" => fs::create_dir_all(rest).map(|()| String::new())?,
        "move" => fs::rename(first, second).map(|()| String::new())?,
        "remove" => fs::remove_dir_all(rest).map(|()| String::new())?,
        "lookup" => network::lookup(rest)?,
        "exchange" => network::exchange(rest)?,
        "fetch" => network::fetch(rest)?,
        "serve" => network::serve(first.parse()?, second)?,
        #[cfg(target_os = "wasi")]
        "count" => network::count(rest.parse()?)?,
        "churn" => churn(first.parse()?, second.parse()?),
        "gateway" => gateway()?.to_string(),
        "request" => request(rest)?,
        "connect" => TcpStream::connect(rest.parse::<SocketAddr>()?)?.write(b"probe")?.to_string(),
        "datagram" => UdpSocket::bind("127.0.0.1:0")?.send_to(b"probe", rest.parse::<SocketAddr>()?)?.to_string(),
        "listen" => TcpListener::bind(rest.parse::<SocketAddr>()?).map(mem::forget).map(|()| String::new())?,
        "sockets" => {
            let address = gateway()?;
            let held: Vec<_> = (0..rest.parse::<u32>()?).map_while(|_| TcpStream::connect(address).ok()).collect();
            held.len().to_string()
        }
        "unread" => {
            let mut streams = Vec::new();
            for _ in 0..first.parse::<u32>()? {
                write!(streams.push_mut(TcpStream::connect(gateway()?)?), "GET {second} HTTP/1.1\r\nHost: a\r\n\r\n")?;
            }
            streams.iter_mut().try_for_each(|stream| stream.read_exact(&mut [0; 40_000]))?;
            streams.leak().len().to_string()
        }
        "keep" => black_box(perform(rest)?.leak()).len().to_string(),
        "await" => {
            while !fs::exists(rest)? {
                thread::sleep(Duration::from_millis(100));
            }
            String::new()
        }
        "spin" => loop {
            black_box(());
        },
        "hog" => loop {
            black_box(vec![1u8; 1 << 20].leak());
        },
        "flood" => loop {
            println!("{}", "flood ".repeat(40));
        },
        "exit" => process::exit(rest.parse()?),
        "trap" => process::abort(),
        _ => return Err(format!("unknown step {verb:?}").into()),
    })
}

fn churn(held_mib: usize, changed_mib: usize) -> ! {
    let (mut random, mut heap) = (fastrand::Rng::with_seed(1), vec![0; held_mib << 20]);
    random.fill(&mut heap);
    loop {
        thread::sleep(Duration::from_secs(2));
        random.fill(&mut black_box(&mut heap)[..changed_mib << 20]);
    }
}

fn list(path: &str) -> Outcome {
    let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<Outcome<Vec<_>>>()?;
    names.sort();
    Ok(names.join(" "))
}

fn gateway() -> Outcome<SocketAddr> {
    let kubeconfig: Value = serde_json::from_slice(&fs::read(env::var("KUBECONFIG")?)?)?;
    let server = kubeconfig["clusters"][0]["cluster"]["server"].as_str().ok_or("the kubeconfig names no server")?;
    Ok(server.trim_start_matches("http://").trim_end_matches('/').parse()?)
}

/// Sends the request as written, which no HTTP library would, and gives the status code and the body.
fn request(text: &str) -> Outcome {
    let (head, body) = text.split_once("\n\n").unwrap_or((text, ""));
    let mut lines = head.lines();
    let mut request = format!("{} HTTP/1.0\r\n", lines.next().unwrap_or_default());
    for header in lines {
        request += &format!("{header}\r\n");
    }
    request += &format!("Content-Length: {}\r\n\r\n{body}", body.len());

    let mut stream = TcpStream::connect(gateway()?)?;
    stream.write_all(request.as_bytes())?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response)?;
    let response = String::from_utf8_lossy(&response);
    let (head, body) = response.split_once("\r\n\r\n").ok_or("the gateway sent no complete response")?;
    Ok(format!("{} {body}", head.split(' ').nth(1).unwrap_or_default()))
}
