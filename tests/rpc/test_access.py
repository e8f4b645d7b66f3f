"""Tokens and TLS, on real servers."""

import contextlib
import datetime
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from google.protobuf import descriptor_pb2, descriptor_pool

import gausscore
from gausscore import Tls
from gausscore.v1.methods import Method
from gausscore_server.rpc.access import Access
from tests.operating import METHODS, call, contents, eventually, logged, request_class, table
from tests.servers import COMMAND, Server

QUERY, OTHER_QUERY, ADMIN = "query-c41f09d2", "query-77ab10e3", "admin-5e0b6a18"
REFUSALS = {"UNAUTHENTICATED", "PERMISSION_DENIED"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server on every address, with tokens from a file and from the environment."""
    file = tmp_path_factory.mktemp("tokens") / "query"
    file.write_text(f"{QUERY}\r\n\r\n{OTHER_QUERY}\r\n", "utf-8-sig")
    folder = tmp_path_factory.mktemp("models")
    arguments = [folder, "--host", "0.0.0.0", "--query-token-file", file, "--log-level", "debug"]
    with Server(*arguments, env={"GAUSSCORE_ADMIN_TOKEN": ADMIN}) as server:
        server.target = server.target.replace("0.0.0.0", "127.0.0.1")
        server.folder = folder
        yield server


def status(server, method, header, request=b""):
    with grpc.insecure_channel(server.target) as channel:
        return call(channel, method, [request], metadata=[("authorization", header)] if header else None)[0]


@pytest.mark.parametrize("method", METHODS)
def test_every_rpc_refuses_a_missing_or_wrong_token(guarded, method):
    headers = [
        None,
        "Bearer",
        "Bearer wrong-token",
        f"Bearer {ADMIN[:-1]}",
        f"Bearer {ADMIN}x",
        ADMIN,
        f"Basic {ADMIN}",
    ]
    assert {status(guarded, method, header) for header in headers} == {"UNAUTHENTICATED"}


def request_about(method, name):
    """A request of any method that names a model, wherever it has a field for that."""
    request = request_class(method)()
    for field in request.DESCRIPTOR.fields:
        if field.name == "name":
            request.name = name
        elif field.message_type and field.message_type.name == "ModelRef" and not field.is_repeated:
            getattr(request, field.name).name = name
    return request.SerializeToString()


def test_with_a_query_token_no_method_changes_anything(guarded):
    with guarded.client(token=ADMIN) as admin, guarded.client(token=OTHER_QUERY) as reader:

        def state():
            files = {path.name: path.read_bytes() for path in guarded.folder.glob("*.safetensors")}
            return {info.name: info.version for info in admin.models()}, files

        def call_every_method(token):
            return {status(guarded, each, f"bearer {token}", request_about(each, "kept")) for each in METHODS}

        for seed in (0, 1):  # so that there is an older version to go back to
            admin.put_model("kept", **contents(seed=seed))
        before = state()
        assert {"OK", "PERMISSION_DENIED"} <= call_every_method(QUERY)
        for change in (  # these need a payload to be valid
            lambda: reader.put_model("kept", **contents(seed=2)),
            lambda: reader.put_model("new", **contents(), temporary=True),
            lambda: reader.model("kept").update(entities=([0], table(1, seed=3))),
        ):
            with pytest.raises(gausscore.PermissionDenied):
                change()
        assert state() == before
        for method in ("RollbackModel", "DeleteModel"):  # so the same requests do change things for a caller who may
            assert status(guarded, method, f"bearer {ADMIN}", request_about(method, "kept")) == "OK"
            assert state() != before
        assert not call_every_method(ADMIN) & REFUSALS


def test_a_method_that_declares_no_rules_is_closed_and_not_retried():
    file = descriptor_pb2.FileDescriptorProto(name="new.proto", message_type=[{"name": "Empty"}])
    file.service.add(name="New").method.add(name="Erase", input_type="Empty", output_type="Empty")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    method, access = Method.of(pool.FindMethodByName("New.Erase")), Access((QUERY,), (ADMIN,), anonymous=True)
    assert not method.retry
    access.authorise(method, f"Bearer {ADMIN}")
    for header in (None, f"Bearer {QUERY}"):
        with pytest.raises(gausscore.PermissionDenied):
            access.authorise(method, header)


def test_a_query_token_reads_what_an_admin_put_and_no_token_is_logged(guarded):
    with guarded.client(token=ADMIN) as admin, guarded.client(token=QUERY) as reader:
        expected = admin.put_model("shared", **contents()).score(0, 0, 1)
        with pytest.raises(gausscore.PermissionDenied, match="admin token"):
            reader.delete_model("shared")
        assert reader.model("shared").score(0, 0, 1) == expected
    with guarded.client(token="wrong-token") as stranger, pytest.raises(gausscore.Unauthenticated):
        stranger.models()
    eventually(lambda: any(line["method"] == "ListModels" for line in logged(guarded, "call ended")[-1:]))
    seen = "".join(guarded.log) + str(guarded.scrape())
    assert not [token for token in (QUERY, OTHER_QUERY, ADMIN, "wrong-token") if token in seen]
    assert "tokens reach this server unencrypted" in seen


def test_anonymous_callers_may_query_and_no_more_over_ipv4_and_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with Server("--host", "::", "--allow-anonymous") as server:
        port = server.target.rpartition(":")[2]
        for server.target in (f"127.0.0.1:{port}", f"[::1]:{port}"):
            assert (status(server, "ListModels", None), status(server, "PutModel", None)) == ("OK", "PERMISSION_DENIED")
        assert server.metric("gausscore_ready") == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.invalid", "localhost.example.invalid", ""])
def test_an_address_beyond_loopback_needs_credentials(host):
    with pytest.raises(gausscore.InvalidArgument, match="needs credentials"):
        Access().check_host(host)
    Access(anonymous=True).check_host(host)


@pytest.mark.parametrize(
    "target",
    [
        "example.invalid:50051",
        "192.0.2.1:50051",
        "dns:///example.invalid:50051",
        "ipv4:127.0.0.1:1,192.0.2.1:1",
        "localhost.example.invalid:1",
        "127.0.0.1.example.invalid:1",
        "[2001:db8::1]:1",
    ],
)
def test_a_client_sends_no_token_in_the_clear_to_another_host(target, monkeypatch):
    for api in (grpc, grpc.aio):  # so that nothing can connect
        monkeypatch.delattr(api, "insecure_channel")
        monkeypatch.delattr(api, "secure_channel")
    for kind in (gausscore.Client, gausscore.AsyncClient):
        with pytest.raises(gausscore.InvalidArgument, match="unencrypted") as refusal:
            kind(target, token=QUERY)
        assert QUERY not in str(refusal.value)
        assert kind(target, token=QUERY, tls=True).target == kind(target, token=QUERY, allow_plain_token=True).target


def identity(folder, name, key=None, days=1):
    """Write a private key, and a certificate for localhost that is its own authority and lasts `days` from now."""
    key, subject = key or ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), x509.random_serial_number(), now - 2 * day, now + days * day
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    certificate_file, key_file, pem = folder / f"{name}.crt", folder / f"{name}.key", serialization.Encoding.PEM
    digest = None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()
    certificate_file.write_bytes(builder.sign(key, digest).public_bytes(pem))
    key_file.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return certificate_file, key_file


def connects(target, *files):
    """Whether a handshake succeeds, given the files of the authority, the private key and the certificate."""
    credentials = grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))
    with grpc.secure_channel(target, credentials) if files else grpc.insecure_channel(target) as channel:
        return call(channel, "ListModels", [b""])[0] != "UNAVAILABLE"


def test_tls_serves_a_new_certificate_without_a_restart_and_keeps_the_old_one_if_it_is_broken(tmp_path):
    (certificate, key), (new_certificate, new_key) = identity(tmp_path, "old"), identity(tmp_path, "new")
    old = certificate.read_text()
    arguments = ["--tls-certificate", certificate, "--tls-key", key, "--health-port", 0, "--log-level", "debug"]
    with Server("--host", "localhost", "--query-token", QUERY, *arguments) as server:

        def served():
            return ssl.get_server_certificate(("localhost", int(server.target.rpartition(":")[2])), timeout=30)

        with server.client(token=QUERY, tls=Tls(certificate)) as connected:
            assert connected.models() == []
            assert not connects(server.target)
            certificate.write_bytes(new_certificate.read_bytes())
            assert served() == served() == old
            key.unlink()
            assert served() == old
            key.write_bytes(new_key.read_bytes())
            assert served() == new_certificate.read_text()
            assert connected.models() == []
        with server.client(token=QUERY, tls=Tls(new_certificate)) as renewed:
            assert renewed.models() == []
        probes = logged(server, "listening")[0]["health_address"]
        assert subprocess.check_output([*COMMAND, "health", "--server", probes], text=True) == "ready\n"
        with grpc.insecure_channel(probes) as channel:
            assert call(channel, "ListModels", [b""])[0] == "UNIMPLEMENTED"
    assert len(logged(server, "keeping the old TLS certificate")) == 2


def test_mutual_tls_admits_only_known_certificates_and_only_to_query(tmp_path):
    (certificate, key), known, unknown = (identity(tmp_path, name) for name in ("server", "known", "unknown"))
    arguments = ["--tls-certificate", certificate, "--tls-key", key, "--tls-client-ca", known[0]]
    with Server("--host", "localhost", "--admin-token", ADMIN, *arguments) as server:
        assert not connects(server.target, certificate)
        assert not connects(server.target, certificate, unknown[1], unknown[0])
        assert connects(server.target, certificate, known[1], known[0])
        with server.client(tls=Tls(certificate, *known)) as reader:
            with pytest.raises(gausscore.PermissionDenied):
                reader.put_model("m", **contents())
            with server.client(tls=Tls(certificate, *known), token=ADMIN) as admin:
                admin.put_model("m", **contents())
            assert reader.model("m").info().entities == 20
        known[0].write_bytes(unknown[0].read_bytes())
        with server.client(tls=Tls(certificate, *unknown)) as admitted:
            assert admitted.model("m").info().entities == 20


def test_unusable_tls_files_are_named(tmp_path):
    (certificate, key), (_, other_key) = identity(tmp_path, "one"), identity(tmp_path, "other")
    for files, problem in [
        ({"key": other_key}, "matching key"),
        ({"key": tmp_path / "absent"}, "absent: No such file"),
        ({"key": key, "client_ca": key}, "PEM certificates"),
        ({}, "needs both"),
    ]:
        with pytest.raises(gausscore.InvalidArgument, match=problem):
            Access(certificate=certificate, **files).tls_files().credentials()


@pytest.mark.parametrize(
    ("make_key", "refused_as"),
    [
        (lambda: rsa.generate_private_key(65537, 2048), None),
        (lambda: ec.generate_private_key(ec.SECP384R1()), None),
        (lambda: ec.generate_private_key(ec.SECP521R1()), "secp521r1"),
        (ed25519.Ed25519PrivateKey.generate, "Ed25519"),
    ],
)
def test_a_certificate_is_refused_at_the_start_exactly_if_no_client_could_connect(make_key, refused_as, tmp_path):
    certificate, key = identity(tmp_path, "server", make_key())
    plain = grpc.server(ThreadPoolExecutor(1))
    port = plain.add_secure_port(
        "localhost:0", grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    )
    plain.start()
    try:
        assert connects(f"localhost:{port}", certificate) == (not refused_as)
    finally:
        plain.stop(None)
    expected = pytest.raises(gausscore.InvalidArgument, match=f"{refused_as}, .* use an RSA, P-256 or P-384 key")
    with expected if refused_as else contextlib.nullcontext():
        Access(certificate=certificate, key=key).tls_files().credentials()


def test_an_expired_certificate_is_reported(tmp_path, caplog):
    certificate, key = identity(tmp_path, "server", days=-1)
    Access(certificate=certificate, key=key).tls_files().credentials()
    assert "clients will refuse the TLS certificate" in caplog.text
