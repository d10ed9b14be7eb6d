//! A rented node takes SSH from the server alone, wherever that is.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use xtask::clouds::{Clouds, configure};
use xtask::{Json, wait_until};

use super::{H100S, buy, delete, on_each, refused};

/// Stands in for the service that tells a caller its address.
fn address_service(answer: Arc<Mutex<&'static str>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut caller in listener.incoming().flatten() {
            BufReader::new(&caller).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(caller, "HTTP/1.0 200 OK\r\n\r\n{}\n", answer.lock().unwrap());
        }
    });
    url
}

fn admitted(clouds: &Clouds) -> Vec<Value> {
    let mut world = clouds.world();
    let rules = world.gcp.all("firewalls").filter(|(_, rule)| rule["name"].text().ends_with("-ssh"));
    let of_gcp = Vec::from_iter(rules.flat_map(|(_, rule)| rule["sourceRanges"].items().to_vec()));
    let groups =
        world.aws.set("securityGroupInfo").iter().filter_map(|group| group["ipPermissions"].as_array());
    let ranges = groups.flatten().flat_map(|rule| rule["ipRanges"].items());
    ranges.map(|range| range["cidrIp"].clone()).chain(of_gcp).collect()
}

#[test]
fn the_rule_follows_the_servers_address() {
    on_each(|clouds, user, fleet| {
        let address = Arc::new(Mutex::new("<html>Sign in to the hotel's network</html>"));
        let settings = format!("address_url: '{}'", address_service(address.clone()));
        configure(user, if fleet == H100S { "aws" } else { "gcp" }, &settings, "");
        refused(clouds, user, fleet).says("does not say what this server's address is").says("ssh_sources");

        *address.lock().unwrap() = "203.0.113.7";
        buy(user, fleet);
        assert_eq!(admitted(clouds), ["203.0.113.7/32"]);
        *address.lock().unwrap() = "198.51.100.9";
        wait_until("the rule to follow", || admitted(clouds) == ["198.51.100.9/32"]);
        delete(clouds, user);
    });
}
