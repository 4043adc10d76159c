# An example. The rules rely on these three job names. With several fleets, give each target a fleet label.
# The units listen on loopback, so first set --metrics-listen to an address that Prometheus can reach.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: bulkhead-server
    static_configs:
      - targets: [server-1.example.test:7430, server-2.example.test:7430, server-3.example.test:7430]
  - job_name: bulkhead-node
    static_configs:
      - targets: [node-1.example.test:7431]
  - job_name: bulkhead-gateway
    static_configs:
      - targets: [gateway-1.example.test:7432, gateway-2.example.test:7432]
