// The page's own link to its node. It reconnects for ever, unless the key is refused.

const SILENCE_MS = 10_000; // The node speaks every 3 s.
const RETRY_MS = 2_000;
const REFUSALS = [4007, 4016]; // 4000 plus gRPC's PERMISSION_DENIED and UNAUTHENTICATED.

// Returns a function that ends the link.
export function follow(key, { onFleet, onContact, onLost, onRefused }) {
  let socket, timer;

  function hangUp() {
    clearTimeout(timer);
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
  }

  function lose(reason) {
    hangUp();
    onLost(reason);
    timer = setTimeout(connect, RETRY_MS);
  }

  function expectWord() {
    clearTimeout(timer);
    timer = setTimeout(lose, SILENCE_MS, "it has gone silent");
  }

  function connect() {
    socket = new WebSocket(new URL("v1/fleet/live", location.href.replace(/^http/, "ws")));
    expectWord();
    socket.onopen = () => socket.send(JSON.stringify({ key }));
    socket.onmessage = ({ data }) => {
      expectWord();
      const message = JSON.parse(data);
      onContact();
      if (message.nodes) onFleet(message);
    };
    socket.onclose = ({ code, reason }) => {
      if (!REFUSALS.includes(code)) return lose(reason);
      hangUp();
      onRefused(reason);
    };
  }

  connect();
  return hangUp;
}
