# One device's settings. Copy this file, edit it, and run: hibernal flash IMAGE DISK --config FILE
# Only the name is required.
format: 1
name: shed

# single: the cluster's only server. server: one of several. agent: a node without an API server.
#role: agent
#join: https://192.168.1.10:6443

# full, or operators-only for a single server that runs no Pods.
#profile: full

# Without an address the device uses DHCP.
#network:
#  address: 192.168.1.20/24
#  gateway: 192.168.1.1
#  dns: [192.168.1.1]
#  ntp: [time.example.com]

# WPA2 or WPA3. Quote a name or a password that has more than letters, digits and spaces.
#wifi:
#  ssid: Garden
#  password: 'correct horse'
#  country: DE

# For downloads and container images.
#proxy:
#  url: http://proxy.example.com:3128
#  except: [example.com]
#registryMirrors:
#  docker.io: [https://mirror.example.com]

# More names for the API server's certificate.
#tlsNames: [shed.example.com]

# A folder on a web server that the device polls for bundles and OS updates.
#channel: https://updates.example.com/stable

# Labels select the device with -l. Values fill in ${values.KEY} in bundles.
#labels: {site: north}
#values: {broker: mqtt.north.example.com}

# auto, ssd, hdd or flash.
#diskClass: auto

# A tunnel that the device opens, so that its kubeconfig works behind NAT.
#wireguard:
#  address: 10.99.0.2/24
#  peer:
#    publicKey: 5Wn0Yz7kC0m3pUq1oYl9mJ2cVx8bR4tE6aS1dF3gH2o=
#    endpoint: vpn.example.com:51820
