# Added to compose.yaml: TLS from the files in ./tls, and the gRPC port open to other machines.
services:
  gausscore:
    environment:
      GAUSSCORE_TLS_CERTIFICATE: /tls/certificate.pem
      GAUSSCORE_TLS_KEY: /tls/key.pem
    ports: !override ["50051:50051"]
    volumes: ["./tls:/tls:ro"]
