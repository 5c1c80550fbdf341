# Every setting.
format: 1
name: shed
role: server
network:
  interface: eth0
  address: 192.168.1.20/24
  gateway: 192.168.1.1
  dns: [192.168.1.1, "::2"]
  ntp: [time.example.com]
wifi:
  ssid: Garden Shed
  password: 0123456789
  country: NO
  security: wpa3
proxy:
  url: http://proxy.example.com:3128
  except: [example.com, 172.16.0.0/12]
registryMirrors:
  docker.io: [https://mirror.example.com, "http://192.168.1.2:5000/v2/hub"]
tlsNames:
  - shed.example.com
trustedKeys:
  - MCowBQYDK2VwAyEAGb9ECWmEzf6FQbrBZ9w7lshQhqowtrbLDFw4rXAxZuE=
diskClass: hdd
wireguard:
  address: 10.99.0.2/24
  privateKey: AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=
  peer:
    publicKey: 5Wn0Yz7kC0m3pUq1oYl9mJ2cVx8bR4tE6aS1dF3gH2o=
    endpoint: vpn.example.com:51820
