// A part of the page with data-follow="N" is fetched again every N seconds. With 0 it only rides along.
async function follow() {
  const parts = [...document.querySelectorAll("[data-follow]")];
  const leader = parts.find((part) => Number(part.dataset.follow) > 0);
  if (!leader) return;
  await new Promise((done) => setTimeout(done, leader.dataset.follow * 1000));
  try {
    if (!document.hidden) await refresh(parts, leader.dataset.source || location.href);
  } catch {
    document.body.classList.add("offline");
  }
  follow();
}

async function refresh(parts, url) {
  const response = await fetch(url);
  if (response.redirected) return location.assign(response.url);
  if (!response.ok) throw new Error(response.statusText);
  document.body.classList.remove("offline");
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of parts) {
    const fresh = page.getElementById(part.id);
    if (!fresh) continue;
    part.dataset.follow = fresh.dataset.follow;
    if (fresh.innerHTML === part.innerHTML) continue;
    // Keep the keyboard's place.
    const stops = () => [...part.querySelectorAll("a, button, summary")];
    const focused = stops().indexOf(document.activeElement);
    part.replaceChildren(...fresh.childNodes);
    stops()[focused]?.focus({ preventScroll: true });
  }
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

follow();
