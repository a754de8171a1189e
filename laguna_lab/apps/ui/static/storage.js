// What the browser stores: the chats and the settings, which all its tabs share, and each tab's drafts.
window.lagunaStorage = (() => {
  // localStorage[CHAT + id] is {time, id, system, exchanges}. That is version 1, which has no field for the version.
  const CHAT = "laguna-lab chat ";
  const OPEN = "laguna-lab open chat"; // in sessionStorage: the open chat's key
  const DRAFTS = "laguna-lab drafts"; // in sessionStorage: {version, message, systems: {id: text}}
  const SETTINGS = "laguna-lab settings"; // in localStorage: {version, models: {a model's name: {a setting: its value}}}
  const VERSION = 1; // of those two

  // The storage may be off or full, and may hold anything.
  function attempt(action, otherwise) {
    try {
      return action();
    } catch {
      return otherwise;
    }
  }

  // The chat, or null if there is none. A text that an exchange lacks counts as empty.
  function read(id) {
    return attempt(() => {
      const { time, system, exchanges } = JSON.parse(localStorage[CHAT + id]);
      if (typeof exchanges[0].question !== "string") return null;
      const whole = ({ question, reasoning = "", answer = "", note = "" }) => ({ question, reasoning, answer, note });
      return { id, time, system, exchanges: exchanges.map(whole) };
    }, null);
  }

  // The newest first.
  function list() {
    const keys = attempt(() => Object.keys(localStorage), []).filter((key) => key.startsWith(CHAT));
    return keys.map((key) => read(key.slice(CHAT.length))).filter(Boolean).sort((a, b) => b.time - a.time);
  }

  // Returns whether the chat was stored.
  function write(id, { system, exchanges }) {
    return attempt(() => Boolean((localStorage[CHAT + id] = JSON.stringify({ time: Date.now(), id, system, exchanges }))), false);
  }

  // `storage` is the name of one of the two, since even looking it up may throw.
  const stored = (storage, key) => attempt(() => JSON.parse(window[storage][key]), null) ?? {};
  const readVersioned = (storage, key) => (stored(storage, key).version === VERSION ? stored(storage, key) : {});

  function writeVersioned(storage, key, fields) {
    if (stored(storage, key).version > VERSION) return; // leave a later release's data alone
    attempt(() => (window[storage][key] = JSON.stringify({ version: VERSION, ...fields })));
  }

  function readTab() {
    const { message, systems } = readVersioned("sessionStorage", DRAFTS);
    return {
      id: attempt(() => sessionStorage[OPEN].slice(CHAT.length), ""),
      message: typeof message === "string" ? message : "",
      systems: new Map(Object.entries(systems ?? {}).filter(([, text]) => typeof text === "string")),
    };
  }

  function writeTab({ id, message, systems }) {
    attempt(() => (sessionStorage[OPEN] = CHAT + id));
    writeVersioned("sessionStorage", DRAFTS, { message, systems: Object.fromEntries(systems) });
  }

  const remove = (id) => attempt(() => localStorage.removeItem(CHAT + id));
  const readSettings = () => ({ ...readVersioned("localStorage", SETTINGS).models });
  const writeSettings = (model, own) => writeVersioned("localStorage", SETTINGS, { models: { ...readSettings(), [model]: own } });

  return { read, list, write, remove, readTab, writeTab, readSettings, writeSettings };
})();
