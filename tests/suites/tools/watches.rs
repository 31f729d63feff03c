//! What a real API server cannot be made to do on cue: fail between two pages, and expire a watch.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use rolewall_lab::*;
use serde_json::{Value, json};

/// Answers the agent's requests one at a time, as the test says.
struct Script(TcpListener);

impl Script {
    /// Waits for the next request for Nodes, which must hold `parameter`. Those for policies are answered.
    fn expect(&self, parameter: &str, held: &mut Vec<TcpStream>) -> TcpStream {
        loop {
            let (stream, _) = self.0.accept().expect("the agent asks again");
            let line = request_line(&stream);
            // The agent's probe connects and asks nothing.
            if line.is_empty() {
                continue;
            }
            if line.contains("/nodes?") {
                assert!(line.contains(parameter), "{line}");
                return stream;
            }
            if line.contains("watch=true") {
                held.push(stream);
                continue;
            }
            let spec = json!({"ingress": [{"name": "etcd", "from": ["nodes"], "ports": ["2379/tcp"]}]});
            answer(
                stream,
                200,
                json!({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "p"}, "spec": spec}]}),
            );
        }
    }
}

/// Reads the whole head, and returns its first line.
pub fn request_line(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    head.into_iter().next().unwrap_or_default()
}

pub fn answer(mut stream: TcpStream, status: u16, body: Value) {
    writeln!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{body}").unwrap();
}

pub fn page(name: &str, address: &str, next: &str) -> Value {
    let addresses =
        json!([{"type": "InternalIP", "address": "no address"}, {"type": "InternalIP", "address": address}]);
    let node = json!({"metadata": {"name": name}, "status": {"addresses": addresses}});
    json!({"metadata": {"resourceVersion": "7", "continue": next}, "items": [node]})
}

pub fn kubeconfig(url: &str) -> Value {
    json!({
        "clusters": [{"name": "c", "cluster": {"server": url}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    })
}

/// An agent that reads from the API server at `url`.
pub fn agent_of_cluster(node: &Host, url: &str) -> Agent {
    write(&node.folder.join("kubeconfig"), kubeconfig(url).to_string());
    let launch = node.agent(Backend::Auto);
    let process = node.spawn([
        "env",
        "KUBECONFIG=kubeconfig",
        binary().to_str().unwrap(),
        "agent",
        "--state-dir=state",
    ]);
    Agent { process, launch }
}

#[test]
fn only_whole_lists_are_applied() {
    let Scene { node, friend, stranger, .. } = &Scene::new();
    let server = Script(node.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap());
    socket2::SockRef::from(&server.0).set_read_timeout(Some(PATIENCE)).unwrap();
    let agent = agent_of_cluster(node, "http://127.0.0.1:8080");

    let held = &mut Vec::new();
    let gone = json!({"kind": "Status", "status": "Failure", "code": 410, "reason": "Expired", "message": "too old"});
    let list = |second_page: Option<Value>, held: &mut Vec<_>| {
        answer(server.expect("limit=", held), 200, page("own", CONTROLLER[0], "more"));
        answer(
            server.expect("continue=more", held),
            if second_page.is_some() { 200 } else { 410 },
            second_page.unwrap_or(gone.clone()),
        );
    };
    let errors = || agent.metrics().get("rolewall_api_errors_total{resource=\"nodes\"}");
    let admits =
        |peer: &Host, is_expected| peer.dial(node, CONTROLLER[0], 2379).connect(is_expected).is_some();

    list(None, held);
    wait_until("the failure is counted", || errors() == 1.0);
    assert!(!agent.is_ready() && node.sh("nft list tables").is_empty());

    list(Some(page("peer", JOINER[0], "")), held);
    let watch = server.expect("resourceVersion=7", held);
    wait_until("it is ready", || agent.is_ready());
    assert!(admits(friend, true) && !admits(stranger, false));

    answer(watch, 200, json!({"type": "ERROR", "object": gone}));
    list(None, held);
    wait_until("both failures are counted", || errors() == 3.0);
    assert_eq!(agent.metrics().get("rolewall_api_up{resource=\"nodes\"}"), 0.0);
    assert!(agent.is_ready() && admits(friend, true));

    agent.after(|| list(Some(page("peer", OUTSIDER[0], "")), held));
    assert!(admits(stranger, true) && !admits(friend, false));

    // As from a proxy whose servers are all down.
    write!(server.expect("watch=true", held), "HTTP/1.1 503 X\r\nContent-Length: 0\r\n\r\n").unwrap();
    wait_until("that is a failure too", || errors() == 4.0);
}
