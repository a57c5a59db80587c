// What the browser keeps. Each conversation has its own key, so that tabs do not undo each other.

const CONVERSATION = "lazulite.conversation.";
const SETTINGS = "lazulite.settings";
const API_KEY = "lazulite.key";

export function conversations() {
  return Object.keys(localStorage)
    .filter((key) => key.startsWith(CONVERSATION))
    .map((key) => JSON.parse(localStorage.getItem(key)))
    .sort((a, b) => b.changed - a.changed);
}

export function saveConversation(conversation) {
  conversation.changed = Date.now();
  localStorage.setItem(CONVERSATION + conversation.id, JSON.stringify(conversation));
}

export const deleteConversation = ({ id }) => localStorage.removeItem(CONVERSATION + id);
export const settings = () => JSON.parse(localStorage.getItem(SETTINGS) ?? "{}");
export const saveSettings = (values) => localStorage.setItem(SETTINGS, JSON.stringify(values));
export const apiKey = () => sessionStorage.getItem(API_KEY) ?? "";
export const saveApiKey = (key) => sessionStorage.setItem(API_KEY, key);
