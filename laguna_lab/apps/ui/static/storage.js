// What the browser stores for conversation.js: the chats, which all its tabs share, and each tab's drafts.
window.lagunaStorage = (() => {
  // localStorage[CHAT + id] is {time, id, system, exchanges}. That is version 1, which has no field for the version.
  const CHAT = "laguna-lab chat ";
  const OPEN = "laguna-lab open chat"; // in sessionStorage: the open chat's key
  const DRAFTS = "laguna-lab drafts", DRAFTS_VERSION = 1; // in sessionStorage: {version, message, systems: {id: text}}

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

  const storedDrafts = () => attempt(() => JSON.parse(sessionStorage[DRAFTS]), null) ?? {};

  function readTab() {
    const drafts = storedDrafts(), { message, systems } = drafts.version === DRAFTS_VERSION ? drafts : {};
    return {
      id: attempt(() => sessionStorage[OPEN].slice(CHAT.length), ""),
      message: typeof message === "string" ? message : "",
      systems: new Map(Object.entries(systems ?? {}).filter(([, text]) => typeof text === "string")),
    };
  }

  function writeTab({ id, message, systems }) {
    attempt(() => {
      sessionStorage[OPEN] = CHAT + id;
      if (storedDrafts().version > DRAFTS_VERSION) return; // leave a later release's drafts alone
      sessionStorage[DRAFTS] = JSON.stringify({ version: DRAFTS_VERSION, message, systems: Object.fromEntries(systems) });
    });
  }

  return { read, list, write, remove: (id) => attempt(() => localStorage.removeItem(CHAT + id)), readTab, writeTab };
})();
